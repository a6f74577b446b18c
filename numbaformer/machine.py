"""The memory and processors that this process may use: the machine's, or a container's or a job's share."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from numbaformer.errors import InputError

_ROOT = Path("/")
_ALWAYS_FITS = 64e6  # bytes, so that a small step does not pay for asking


def memory_size() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int((group / name).read_text()))
    return int(min(sizes))


def processor_quota() -> int | None:
    """How many processors' worth of time is allowed, if there is a limit."""
    quotas = []
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                allowed, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas += [math.ceil(allowed / period)] * (allowed > 0)
    return min(quotas, default=None)


def allowed_cores() -> int | None:
    """How many cores a quota or a set of processors leaves this process. None if it has the whole machine."""
    import psutil

    limits = [quota] if (quota := processor_quota()) else []
    if hasattr(os, "sched_getaffinity") and (count := len(os.sched_getaffinity(0))) < (os.cpu_count() or 0):
        limits.append(count)
    if limits and (cores := psutil.cpu_count(logical=False)):
        limits.append(cores)
    return min(limits, default=None)


def performance_cores() -> int | None:
    """How many a Mac has. A GEMM gives each thread an equal share, so an efficiency core would hold it up."""
    if sys.platform != "darwin":
        return None
    count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    name = b"hw.perflevel0.logicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value or None


def check_fits(what: str, size: int, advice: str) -> None:
    """Refuse what cannot fit: the system grants memory that it does not have, and kills the process later.

    `size` should be a low estimate, so that nothing which can fit is refused.
    """
    if size > _ALWAYS_FITS and size > (memory := memory_size()):
        raise InputError(
            f"{what} needs at least {in_units(size)}, but the machine has {in_units(memory)}: {advice}"
        )


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in the layouts of versions 2 and 1."""
    paths = {"": "/", controller: "/"}
    with suppress(OSError, ValueError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            paths |= {name: path for name in names.split(",") if name in paths}
    for name, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (_ROOT / "sys/fs/cgroup" / name / group for group in (own, *own.parents))
