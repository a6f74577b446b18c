"""Graph capture and replay: a pass's launches are noted once, and made again with no Python between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels.cpu.runtime.job import address_of
from numbaformer.kernels.cpu.runtime.launch import THREADS, Launches
from numbaformer.kernels.cpu.runtime.memory import GraphPool, aligned_zeros, borrowing_from
from numbaformer.kernels.cpu.runtime.workers import (
    FAILED,
    FINISHED,
    NEXT,
    PITCH,
    SCRATCH,
    SCRATCH_BYTES,
    WORKERS,
)
from numbaformer.kernels.cpu.simd.pointer import CHECKED
from numbaformer.kernels.protocol import Buffer


class Graph:
    def __init__(self, scratch_of: Callable[[int], Buffer]) -> None:
        self.launches: Launches = []
        self._scratch_of = scratch_of
        self._threads = THREADS.size

    def is_valid(self) -> bool:
        """Not if the capture was cancelled, the count of threads has changed, or a profiler listens."""
        return bool(self.launches) and THREADS.size == self._threads and not THREADS.listeners

    def update(self, staged: Buffer, values: NDArray[Any]) -> None:
        staged[...] = values

    def replay(self) -> None:
        plans, workers, _ = self._chain
        plans[:, FINISHED::PITCH] = 0
        THREADS.replay(address_of(plans), workers)
        if CHECKED and plans[:, FAILED].any():
            raise IndexError("a replayed kernel reached outside a buffer")

    @cached_property
    def _chain(self) -> tuple[NDArray[np.int64], int, Any]:
        """Plans that each lead to the next, so the threads are started once; their workers; their scratch."""
        plans = np.stack([plan for plan, _ in self.launches])
        self.launches = [(plan, held) for plan, (_, held) in zip(plans, self.launches, strict=True)]
        plans[0, WORKERS] = workers = int(plans[:, WORKERS].max())
        scratch = self._scratch_of(workers * int(plans[:, SCRATCH_BYTES].max()) // 4)
        plans[:, SCRATCH], plans[:-1, NEXT] = address_of(scratch), plans.shape[1]
        return plans, workers, scratch


@contextmanager
def capture(scratch_of: Callable[[int], Buffer] = aligned_zeros) -> Iterator[Graph]:
    """Note this Python thread's launches as it makes them."""
    graph, THREADS.caller.captured = Graph(scratch_of), []
    try:
        yield graph
        graph.launches = THREADS.caller.captured or []
    finally:
        cancel_capture()


class LastingGraphs:
    """Many graphs that are kept, and never run at once. So they share their buffers and scratch memory."""

    def __init__(self) -> None:
        self._pool, scratch = GraphPool(), cache(aligned_zeros)
        self._scratch_of = lambda size: scratch(1 << size.bit_length())

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        with (
            borrowing_from(self._pool),
            capture(self._scratch_of) as graph,
        ):
            yield graph


def cancel_capture() -> None:
    THREADS.caller.captured = None


@contextmanager
def outside_capture() -> Iterator[None]:
    """For launches whose result lasts, such as packing a weight."""
    captured, THREADS.caller.captured = THREADS.caller.captured, None
    try:
        yield
    finally:
        THREADS.caller.captured = captured
