"""The worker threads, which take a launch's tasks beside the thread that launches it.

A launch is posted in a mailbox, and never waits for a worker that has not joined it. An idle worker spins,
offering its core to any other process, and then sleeps. `prange` does neither, so it is slow on shared cores.
"""

import ctypes
import sys
from functools import cached_property
from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.runtime.jit import machine_code, should_be_cached
from numbaformer.kernels.cpu.runtime.job import run_task
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.primitive import INT32, INT64, Emitter, Value, nothing, primitive
from numbaformer.kernels.cpu.simd.target import NEON, PORTABLE, TUNING

# The words of a launch's plan. The job follows them, then a count of finished tasks, and one for each worker.
WORKERS, FAILED, KERNEL, TASKS, SCRATCH, SCRATCH_BYTES, NEXT, JOB = range(8)
PITCH = 16  # words, so that no two counters share a pair of cache lines
FINISHED, COUNTERS = 256 - PITCH, 256
# The words of the mailbox: three C functions, the open plan, and counts. Worker w has two from w · PITCH on.
_YIELD, _ACQUIRE, _RELEASE, _PLAN, _POSTED, _JOINED, _STARTED = range(7)
_ASLEEP, _LOCK = range(2)
POST, JOIN = 1, 2  # the stages of a launch: offer it to the workers; work on it too, until it is finished

_PAUSES = 32  # between two yields of the core
_IDLE_PAUSES = 200 * _PAUSES  # about 0.3 ms, which bridges the Python between two launches
_WORDS = types.CPointer(types.int64)


@primitive(lambda *_: _WORDS)
def _words_at(emitter: Emitter, address: Value) -> Any:
    return emitter.builder.inttoptr(emitter.integer(address), INT64.as_pointer())


def _atomic(operation: str) -> Any:
    def emit(emitter: Emitter, words: Value, index: Value, operand: Value) -> Any:
        word = emitter.builder.gep(words.code, [emitter.integer(index)])
        return emitter.builder.atomic_rmw(operation, word, emitter.integer(operand), "seq_cst")

    return primitive(lambda *_: types.int64)(emit)


_add, _exchange = _atomic("add"), _atomic("xchg")  # each gives the word's earlier value


@primitive(lambda *_: types.int64)
def _read(emitter: Emitter, words: Value, index: Value) -> Any:
    return emitter.builder.load_atomic(
        emitter.builder.gep(words.code, [emitter.integer(index)]), "seq_cst", 8
    )


@primitive(nothing)
def _call(emitter: Emitter, function: Value, argument: Value) -> None:
    """A C function, which may ignore its argument and the 1 that follows it."""
    kind = ir.FunctionType(ir.VoidType(), [INT64, INT64]).as_pointer()
    emitter.builder.call(emitter.builder.inttoptr(function.code, kind), [emitter.integer(argument), INT64(1)])


@primitive(nothing)
def _pause(emitter: Emitter) -> None:
    if TUNING is NEON:  # its `yield` takes no time, but an instruction barrier does
        emitter.call("llvm.aarch64.isb", ir.VoidType(), INT32(15))
    elif TUNING is not PORTABLE:
        emitter.call("llvm.x86.sse2.pause", ir.VoidType())


@inline
def _rest(mailbox: Any, pauses: int) -> int:
    _pause()
    if pauses % _PAUSES == _PAUSES - 1:
        _call(mailbox[_YIELD], 0)
    return pauses + 1


@subroutine
def _work(mailbox: Any, address: int, worker: int) -> None:
    """Do this worker's share of the tasks, whose rows it may still have in cache, then help the others."""
    while True:
        plan, job = _words_at(address), _words_at(address + 8 * JOB)
        workers, tasks, finished, pauses = plan[WORKERS], plan[TASKS], 0, 0
        scratch = plan[SCRATCH] + worker * plan[SCRATCH_BYTES]
        for offset in range(workers):
            owner = (worker + offset) % workers
            while True:
                task = owner * tasks // workers + _add(plan, COUNTERS + owner * PITCH, 1)
                if task >= (owner + 1) * tasks // workers:
                    break
                if run_task(plan[KERNEL], job, task, scratch, scratch + plan[SCRATCH_BYTES]):
                    plan[FAILED] = 1
                finished += 1
        _add(plan, FINISHED, finished)
        if not plan[NEXT]:
            return
        while _read(plan, FINISHED) < tasks:  # the next plan reads what this one wrote
            pauses = _rest(mailbox, pauses)
        address += 8 * plan[NEXT]


def _launch(mailbox: Any, plan: int, stages: int) -> None:
    workers = _words_at(plan)[WORKERS]
    if stages & POST:
        for owner in range(workers):
            _words_at(plan)[COUNTERS + owner * PITCH] = 0
    if workers > 1 and stages & POST:  # with one, other Python threads may be launching too
        _exchange(mailbox, _PLAN, plan)
        _add(mailbox, _POSTED, 1)
        for own in range(PITCH, workers * PITCH, PITCH):
            if _read(mailbox, own + _ASLEEP) and _exchange(mailbox, own + _ASLEEP, 0):
                _call(mailbox[_RELEASE], mailbox[own + _LOCK])
    if stages & JOIN:
        _work(mailbox, plan, 0)
    if workers > 1 and stages & JOIN:
        _exchange(mailbox, _PLAN, 0)  # every task has been taken, by this thread or one that has joined
        pauses = 0
        while _read(mailbox, _JOINED):
            pauses = _rest(mailbox, pauses)


def _serve(mailbox: Any) -> None:
    worker, seen, pauses = _add(mailbox, _STARTED, 1) + 1, 0, 0
    while True:
        if _read(mailbox, _POSTED) != seen:
            seen = _read(mailbox, _POSTED)
            _add(mailbox, _JOINED, 1)  # first, so that the plan stays as it is while this reads it
            plan = _read(mailbox, _PLAN)
            if plan != 0 and worker < _words_at(plan)[WORKERS]:
                _work(mailbox, plan, worker)
                pauses = 0
            _add(mailbox, _JOINED, -1)
        pauses = _rest(mailbox, pauses)
        if pauses > _IDLE_PAUSES:
            asleep, pauses = worker * PITCH + _ASLEEP, 0
            _exchange(mailbox, asleep, 1)
            # A launch that has just come either shows here, or has seen the flag and releases the lock.
            if _read(mailbox, _POSTED) == seen or not _exchange(mailbox, asleep, 0):
                _call(mailbox[_ACQUIRE], mailbox[worker * PITCH + _LOCK])


def has_never_launched() -> bool:
    """Whether the kernel cache is empty, since every launch needs this."""
    return should_be_cached(_launch)


def _python(name: str, *arguments: Any) -> Any:
    """A function of Python's C interface, whose threads and locks are portable and need no GIL."""
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_void_p] * len(arguments))((name, ctypes.pythonapi))(
        *arguments
    )


class Workers:
    """Up to `most` - 1 threads, which start when they are first wanted. They take one launch at a time."""

    def __init__(self, most: int) -> None:
        self._address, self._count = (
            _python("PyMem_RawCalloc", most * PITCH, 8),
            1,
        )  # the threads outlive Python's objects
        self._mailbox = (ctypes.c_int64 * (most * PITCH)).from_address(self._address)
        api = ctypes.pythonapi
        if sys.platform == "win32":
            offer = ctypes.windll.kernel32.SwitchToThread
        else:
            offer = api.sched_yield
        functions = offer, api.PyThread_acquire_lock, api.PyThread_release_lock
        self._mailbox[:_PLAN] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]

    def launch(self, plan: int, workers: int, stages: int = POST | JOIN) -> None:
        if workers > self._count:
            self._start(workers)
        self._launch(self._address, plan, stages)

    @cached_property
    def _launch(self) -> Any:
        address = machine_code(_launch, (_WORDS, types.int64, types.int64), for_c=True)
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)

    def _start(self, workers: int) -> None:
        """If the system refuses a thread, the others do its share."""
        serve = machine_code(_serve, (_WORDS,), for_c=True)
        for worker in range(self._count, workers):
            self._mailbox[worker * PITCH + _LOCK] = lock = _python("PyThread_allocate_lock")
            _python("PyThread_acquire_lock", lock, 1)
            self._count += 1
            _python("PyThread_start_new_thread", serve, self._address)
