"""Launching a kernel: a function `(job, task, scratch)` that does one numbered task.

One compiled loop hands out the tasks of every kernel, so none pays for compiling `parallel=True`.
"""

import os
import struct
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.kernels.cpu.runtime.jit import machine_code
from numbaformer.kernels.cpu.runtime.job import address_of, job_type, writer
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.runtime.workers import COUNTERS, FAILED, FINISHED, JOB, PITCH, Workers
from numbaformer.kernels.cpu.simd.pointer import CHECKED, LINE, PointerType
from numbaformer.kernels.protocol import LaunchListener
from numbaformer.machine import processor_quota

Job = TypeVar("Job", bound=tuple[Any, ...])
Launches: TypeAlias = list[tuple[NDArray[np.int64], Any]]  # plans, and jobs that keep their buffers alive

_HEADER = struct.Struct("q" * JOB)
GRAIN = 1 << 14  # elements of light work that are worth a task


@runtime_checkable
class _Counted(Protocol):
    def flop(self) -> float:
        """A job's floating-point operations, for the profiler."""


class LaunchContext:
    """The memory of one launch at a time, on `size` threads, which is at most `most`."""

    def __init__(self, most: int) -> None:
        self.size = self.most = most
        self.lock = threading.Lock()
        self.scratch = aligned_zeros(0)
        self.plan = aligned_zeros(2 * (COUNTERS + most * PITCH)).view(np.int64)
        self.plan_address, self.plan_bytes = address_of(self.plan), self.plan.data


class _Caller(threading.local):
    """Where each Python thread launches from."""

    def __init__(self, shared: LaunchContext) -> None:
        self.context: Callable[[], LaunchContext] = lambda: shared
        self.captured: Launches | None = None


class ThreadPool:
    """The workers take one launch at a time, so Python's threads share one launch context."""

    def __init__(self) -> None:
        self.shared = LaunchContext(numba.config.NUMBA_NUM_THREADS)
        self.caller = _Caller(self.shared)
        if "NUMBA_NUM_THREADS" not in os.environ:
            self.resize(processor_quota() or self.size)
        self.listeners: list[LaunchListener] = []
        self.start = Workers(self.shared.most).launch

    @property
    def size(self) -> int:
        """How many threads the caller's next launch may use."""
        return self.caller.context().size

    def resize(self, count: int) -> None:
        """Use `count` threads, or NUMBA_NUM_THREADS if that is fewer."""
        if count < 1:
            raise InputError(f"threads must be at least 1, not {count}")
        self.shared.size = min(int(count), self.shared.most)

    def after_fork(self) -> None:
        """A child inherits none of the pool's threads, and could hang waiting for one."""
        self.shared.size = self.shared.most = 1
        self.shared.lock.release()

    def run(
        self, code: int, write: Callable[..., None], job: tuple[Any, ...], tasks: int, scratch: int
    ) -> None:
        scratch, context = -(-scratch // LINE) * LINE, self.caller.context()
        with context.lock:
            workers = min(context.size, context.most, tasks)
            if context.scratch.size < workers * scratch:
                context.scratch = aligned_zeros(workers * scratch)
            header = workers, 0, code, tasks, address_of(context.scratch), 4 * scratch, 0
            _HEADER.pack_into(context.plan_bytes, 0, *header)
            write(context.plan_bytes, _HEADER.size, job)
            if (captured := self.caller.captured) is not None:
                captured.append((context.plan.copy(), job))
            start = time.perf_counter()
            self.start(context.plan_address, workers)
            for listener in self.listeners:
                listener(tasks, time.perf_counter() - start, job.flop if isinstance(job, _Counted) else float)
            if CHECKED and context.plan[FAILED]:
                raise IndexError(f"a kernel reached outside a buffer of its {type(job).__name__}")


THREADS = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=THREADS.shared.lock.acquire,
        after_in_parent=THREADS.shared.lock.release,
        after_in_child=THREADS.after_fork,
    )


class Kernel(Generic[Job]):
    """A decorator. The function has one signature, and is compiled or loaded at its first launch."""

    def __init__(self, function: Callable[[Job, int, Any], None]) -> None:
        job = job_type(function.__annotations__["job"])
        self.function = function
        self.arguments = job, types.int64, PointerType(types.float32)
        assert JOB + len(job.format) <= FINISHED

    @cached_property
    def _write(self) -> Callable[..., None]:
        return writer(self.arguments[0])

    @cached_property
    def _code(self) -> int:
        return machine_code(self.function, self.arguments)

    def __call__(self, job: Job, tasks: int, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1 in any order, lending each `scratch` elements of unwritten memory."""
        if tasks:
            THREADS.run(self._code, self._write, job, tasks, scratch)


def ceil_div(size: int, piece: int) -> int:
    return -(-size // piece)


def rows_per_task(width: int) -> int:
    return max(1, GRAIN // max(1, width))
