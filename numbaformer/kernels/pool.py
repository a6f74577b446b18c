"""A pool of memory blocks in size classes, so that a warm training step allocates nothing."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Generic, TypeVar

Block = TypeVar("Block")

_SMALLEST = 512
_CLASSES_PER_DOUBLING = 8


def size_class(size: int) -> int:
    """`size` bytes rounded up by at most an eighth, so that batches of similar sizes share blocks."""
    step = max(_SMALLEST, (1 << size.bit_length()) // (2 * _CLASSES_PER_DOUBLING))
    return max(step, -(-size // step) * step)


class Pool(Generic[Block]):
    """Lends blocks. The borrower appends a block to the shelf that came with it, to give it back."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self._shelves: dict[int, list[Block]] = {}
        self._sizes: list[int] = []
        self.reserved = 0  # bytes, lent or not

    def take(self, size: int) -> tuple[Block, list[Block]]:
        """A block of at least `size` bytes, and its shelf."""
        size = size_class(size)
        shelf = self._shelves.get(size)
        if shelf:
            return shelf.pop(), shelf
        # A small batch borrows a large one's blocks, or every batch size would keep a set of its own.
        for larger in self._sizes[bisect_left(self._sizes, size) :]:
            if larger > 4 * size:
                break
            if spare := self._shelves[larger]:
                return spare.pop(), spare
        block = self._allocate(size)
        self.reserved += size
        if shelf is None:
            shelf = self._shelves[size] = []
            insort(self._sizes, size)
        return block, shelf

    def drain(self) -> list[Block]:
        """Hand over every idle block, for the caller to free."""
        idle = []
        for size, shelf in self._shelves.items():
            self.reserved -= size * len(shelf)
            idle += shelf
            shelf.clear()
        return idle
