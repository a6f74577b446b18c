"""Refusing what cannot fit. The system grants memory that it does not have, and kills the process later."""

from contextlib import suppress
from pathlib import Path

import psutil

from numbaformer.errors import InputError

_GROUPS = Path("/sys/fs/cgroup")
_ALWAYS_FITS = 64e6  # bytes, so that a small step does not pay for asking


def memory_size() -> int:
    """The machine's bytes, or a container's limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int((_GROUPS / name).read_text()))
    return int(min(sizes))


def check_fits(what: str, size: int, advice: str) -> None:
    """`size` should be a low estimate, so that nothing which can fit is refused."""
    if size > _ALWAYS_FITS and size > (memory := memory_size()):
        raise InputError(
            f"{what} needs at least {in_units(size)}, but the machine has {in_units(memory)}: {advice}"
        )


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
