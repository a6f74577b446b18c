"""Running a kernel's tasks on Numba's threads.

A kernel is a function `(job, task, scratch)` that does one numbered task. One compiled loop hands out
the tasks of every kernel, so no kernel pays for compiling `parallel=True`, and none can nest a launch.
"""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.kernels.cpu.runtime.jit import machine_code
from numbaformer.kernels.cpu.runtime.job import add_to, address_of, job_type, poll, run_task, writer
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.simd.pointer import CHECKED, LINE, PointerType
from numbaformer.kernels.cpu.simd.primitive import Emitter, Value, primitive
from numbaformer.kernels.protocol import LaunchListener
from numbaformer.machine import processor_quota

Job = TypeVar("Job", bound=tuple[Any, ...])
Launches: TypeAlias = list[tuple[NDArray[np.int64], Any]]  # plans, and jobs that keep their buffers alive

# The words of a launch's plan. The job follows them, then a count of finished tasks, and one for each worker.
WORKERS, FAILED, KERNEL, TASKS, SCRATCH, SCRATCH_BYTES, NEXT, JOB = range(8)
_HEADER = struct.Struct("q" * JOB)
COUNTER_PITCH = 16  # words, so that no two counters share a pair of cache lines
FINISHED, COUNTERS = 256 - COUNTER_PITCH, 256
_WORDS = types.CPointer(types.int64)

# How long an idle thread spins before it sleeps: long enough to bridge the Python between two launches.
# OpenMP's own 300,000 spins would hold a core for milliseconds while another process waits for it.
_SPINS = 1500

GRAIN = 1 << 14  # elements of light work that are worth a task


@primitive(lambda *_: _WORDS)
def _further(emitter: Emitter, plan: Value, words: Value) -> Any:
    return emitter.builder.gep(plan.code, [emitter.integer(words)])


def _work(identity: Any, _sizes: Any, _steps: Any, plan: Any) -> None:
    """Do one worker's share of the tasks, whose rows it may still have in cache, then help the others.

    If another plan follows, the worker waits for this one's tasks, and never for a thread that has not begun.
    """
    while True:
        worker, workers, tasks, job = identity[0], plan[WORKERS], plan[TASKS], _further(plan, JOB)
        scratch, finished = plan[SCRATCH] + worker * plan[SCRATCH_BYTES], 0
        for offset in range(workers):
            owner = (worker + offset) % workers
            while True:
                task = owner * tasks // workers + add_to(plan, COUNTERS + owner * COUNTER_PITCH, 1)
                if task >= (owner + 1) * tasks // workers:
                    break
                if run_task(plan[KERNEL], job, task, scratch, scratch + plan[SCRATCH_BYTES]):
                    plan[FAILED] = 1
                finished += 1
        if not plan[NEXT]:
            return
        finished += add_to(plan, FINISHED, finished)
        while finished < tasks:
            finished = poll(plan, FINISHED)
        plan = _further(plan, plan[NEXT])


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
        self.plan = aligned_zeros(2 * (COUNTERS + most * COUNTER_PITCH)).view(np.int64)
        self.counters = self.plan[COUNTERS::COUNTER_PITCH]
        self.plan_address, self.plan_bytes = address_of(self.plan), self.plan.data


class _Caller(threading.local):
    """Where each Python thread launches from."""

    def __init__(self, shared: LaunchContext) -> None:
        self.context: Callable[[], LaunchContext] = lambda: shared
        self.captured: Launches | None = None


class ThreadPool:
    """Numba's threads. They share one launch context: the workqueue layer allows one launch at a time."""

    def __init__(self) -> None:
        self.shared = LaunchContext(numba.config.NUMBA_NUM_THREADS)
        self.caller = _Caller(self.shared)
        if "NUMBA_NUM_THREADS" not in os.environ:
            self.resize(processor_quota() or self.size)
        self.listeners: list[LaunchListener] = []
        # Numba's pool passes worker w the address `0 + w · 1`, which serves as its number.
        self._zero, self._one = (ctypes.pointer(ctypes.c_int64(value)) for value in (0, 1))

    @property
    def size(self) -> int:
        """How many threads the caller's next launch may use."""
        return self.caller.context().size

    def resize(self, count: int) -> None:
        """Use `count` threads, or as many as Numba's pool has if that is fewer."""
        if count < 1:
            raise InputError(f"threads must be at least 1, not {count}")
        self.shared.size = min(int(count), self.shared.most)

    def after_fork(self) -> None:
        """A child inherits none of the pool's threads, and would die or hang waiting for them."""
        self.shared.size = self.shared.most = 1
        self.shared.lock.release()

    @cached_property
    def _worker(self) -> Any:
        address = machine_code(_work, (_WORDS,) * 4, for_c=True)
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address)

    @cached_property
    def _parallel_for(self) -> Any:
        """What `prange` calls, in whichever threading layer Numba chose. Its size is a plan's first word."""
        is_ours = not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
        if is_ours:
            os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
        numba.get_num_threads()  # starts the layer, and OpenMP reads its settings as it loads
        if is_ours:
            del os.environ["GOMP_SPINCOUNT"]
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_size_t] * 2, ctypes.c_int)
        return signature(llvmlite.binding.address_of_symbol("numba_parallel_for"))

    def start(self, plan: int, workers: int) -> None:
        if workers == 1:
            self._worker(self._zero, None, None, plan)
        else:
            self._parallel_for(self._worker, self._zero, plan, self._one, plan, 0, 1, workers)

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
            context.counters.fill(0)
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
