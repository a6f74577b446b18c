"""Launching a kernel: a function `(job, task, scratch)` that does one numbered task.

One compiled loop hands out the tasks of every kernel, so none pays for compiling `parallel=True`.
"""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.forks import at_fork
from numbaformer.kernels.cpu.runtime.background import COMPILERS
from numbaformer.kernels.cpu.runtime.jit import machine_code, should_be_cached
from numbaformer.kernels.cpu.runtime.job import address_of, job_type, lister, writer
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros, held_by_graph
from numbaformer.kernels.cpu.runtime.stream import Stream
from numbaformer.kernels.cpu.runtime.workers import (
    COUNTERS,
    FAILED,
    FINISHED,
    JOB,
    PITCH,
    Workers,
    has_never_launched,
)
from numbaformer.kernels.cpu.simd.pointer import CHECKED, LINE, PointerType
from numbaformer.kernels.protocol import LaunchListener
from numbaformer.machine import performance_cores, processor_quota

Job = TypeVar("Job", bound=tuple[Any, ...])
Launches: TypeAlias = list[tuple[NDArray[np.int64], Any]]  # plans, and what keeps their buffers alive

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
        self.is_asynchronous = False


class ThreadPool:
    """The workers take one launch at a time, so Python's threads share one launch context."""

    def __init__(self) -> None:
        self.shared = LaunchContext(numba.config.NUMBA_NUM_THREADS)
        self.caller, self.start = _Caller(self.shared), Workers(self.shared.most).launch
        self.stream = Stream(len(self.shared.plan), self.start)
        if "NUMBA_NUM_THREADS" not in os.environ:
            self.resize(processor_quota() or performance_cores() or self.size)
        self.listeners: list[LaunchListener] = []

    @property
    def size(self) -> int:
        """How many threads the caller's next launch may use."""
        return self.caller.context().size

    def resize(self, count: int) -> None:
        """Use `count` threads, or NUMBA_NUM_THREADS if that is fewer."""
        if count < 1:
            raise InputError(f"threads must be at least 1, not {count}")
        with self.shared.lock:
            self.stream.synchronise()  # every plan of a chain is for the same workers
            self.shared.size = min(int(count), self.shared.most)

    def before_fork(self) -> None:
        self.shared.lock.acquire()
        self.stream.synchronise()

    def after_fork(self) -> None:
        """A child inherits none of the pool's threads, and could hang waiting for one."""
        self.shared.size = self.shared.most = 1
        self.shared.lock.release()

    @contextmanager
    def asynchronous(self) -> Iterator[None]:
        """This Python thread's launches return at once, unless they are being timed or checked."""
        before, self.caller.is_asynchronous = self.caller.is_asynchronous, not (self.listeners or CHECKED)
        try:
            yield
        finally:
            self.caller.is_asynchronous = before
            self.synchronise()

    def synchronise(self) -> None:
        if self.stream.end:
            with self.shared.lock:
                self.stream.synchronise()

    def replay(self, plans: int, workers: int) -> None:
        """Run the chain of plans at an address, once every earlier launch has finished."""
        self.synchronise()
        with (context := self.caller.context()).lock:
            if context is self.shared and self.stream.end:
                self.stream.synchronise()
            self.start(plans, workers)

    def run(self, kernel: "Kernel[Any]", job: tuple[Any, ...], tasks: int, scratch: int) -> None:
        code, caller, stream = kernel.code, self.caller, self.stream
        scratch, context = -(-scratch // LINE) * LINE, caller.context()
        if context is not self.shared:
            self.synchronise()
        with context.lock:
            waits = context is not self.shared or not caller.is_asynchronous or caller.captured is not None
            workers = min(context.size, context.most, tasks if waits else context.most)
            if context.scratch.size < workers * scratch:
                context.scratch = aligned_zeros(workers * scratch)
            header = workers, 0, code, tasks, address_of(context.scratch), 4 * scratch, 0
            memory, offset = (context.plan_bytes, 0) if waits else (stream.bytes, stream.next_plan())
            _HEADER.pack_into(memory, offset, *header)
            kernel.write(memory, offset + _HEADER.size, job)
            if not waits:
                return stream.add([context.scratch, *kernel.arrays(job)])
            if context is self.shared and stream.end:
                stream.synchronise()
            if (captured := caller.captured) is not None:
                captured.append((context.plan.copy(), held_by_graph(kernel.arrays(job))))
            start = time.perf_counter()
            self.start(context.plan_address, workers)
            for listener in self.listeners:
                listener(tasks, time.perf_counter() - start, job.flop if isinstance(job, _Counted) else float)
            if CHECKED and context.plan[FAILED]:
                raise IndexError(f"a kernel reached outside a buffer of its {type(job).__name__}")


THREADS = ThreadPool()
at_fork(
    before=THREADS.before_fork, after_in_parent=THREADS.shared.lock.release, after_in_child=THREADS.after_fork
)


class Kernel(Generic[Job]):
    """A decorator. The function has one signature, and is compiled or loaded at its first launch."""

    def __init__(self, function: Callable[[Job, int, Any], None]) -> None:
        job = job_type(function.__annotations__["job"])
        self.function = function
        self.arguments = job, types.int64, PointerType(types.float32)
        assert JOB + len(job.format) <= FINISHED

    @cached_property
    def write(self) -> Callable[..., None]:
        return writer(self.arguments[0])

    @cached_property
    def arrays(self) -> Callable[[tuple[Any, ...]], list[Any]]:
        return lister(self.arguments[0])

    @cached_property
    def code(self) -> int:
        if should_be_cached(self.function):
            COMPILERS.claim(self)
            COMPILERS.start(THREADS.shared.size)
        return machine_code(self.function, self.arguments)

    def __call__(self, job: Job, tasks: int, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1 in any order, lending each `scratch` elements of unwritten memory."""
        if tasks:
            THREADS.run(self, job, tasks, scratch)


def expect(kernels: list[Kernel[Any]]) -> None:
    """Compile these on the other cores: at once if the cache is empty, or else when any kernel is missed.

    So a job that finds all that it needs starts no process.
    """
    COMPILERS.expect(kernel for kernel in kernels if should_be_cached(kernel.function))
    if has_never_launched():
        COMPILERS.start(THREADS.shared.size)


def ceil_div(size: int, piece: int) -> int:
    return -(-size // piece)


def rows_per_task(width: int) -> int:
    return max(1, GRAIN // max(1, width))
