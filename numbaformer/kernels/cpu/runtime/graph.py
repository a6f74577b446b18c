"""Graph capture and replay: a pass's launches are noted once, and made again with no Python between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels.cpu.runtime.job import address_of
from numbaformer.kernels.cpu.runtime.launch import THREADS, Launches
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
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
    def __init__(self) -> None:
        self.launches: Launches = []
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
        plans[0, WORKERS] = workers = int(plans[:, WORKERS].max())
        scratch = aligned_zeros(workers * int(plans[:, SCRATCH_BYTES].max()) // 4)
        plans[:, SCRATCH], plans[:-1, NEXT] = address_of(scratch), plans.shape[1]
        return plans, workers, scratch


@contextmanager
def capture() -> Iterator[Graph]:
    """Note this Python thread's launches as it makes them."""
    graph, THREADS.caller.captured = Graph(), []
    try:
        yield graph
        graph.launches = THREADS.caller.captured or []
    finally:
        cancel_capture()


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
