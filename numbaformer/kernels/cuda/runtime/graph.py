"""Graph capture and replay: a pass's launches are noted once, and made again as one CUDA graph."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from numbaformer.kernels.cuda.runtime.driver import Launch
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, Memory
from numbaformer.kernels.pool import Pool


class Graph:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.launches: list[Launch] = []
        self.blocks: list[DeviceArray] = []  # which its kernels write, so nothing else may borrow them

    def is_valid(self) -> bool:
        return bool(self.launches)

    def update(self, staged: DeviceArray, values: NDArray[Any]) -> None:
        self._memory.write(staged, values)

    def replay(self) -> None:
        self._memory.driver.launch_graph(self._executable)

    @cached_property
    def _executable(self) -> Any:
        driver = self._memory.driver
        executable = driver.load_graph(self.launches)
        weakref.finalize(self, driver.free_graph, executable).atexit = False
        return executable


@contextmanager
def capture(memory: Memory) -> Iterator[Graph]:
    """Note this Python thread's launches as it makes them. Their buffers come from the graph's own pool."""
    graph, caller = Graph(memory), memory.caller

    def borrow(size: int) -> DeviceArray:
        graph.blocks.append(memory.borrow(memory.pool, (size // 4,), "int32"))
        return graph.blocks[-1]

    caller.captured, caller.pool = [], Pool(borrow)
    try:
        yield graph
        graph.launches = caller.captured or []
    finally:
        memory.cancel_capture()
