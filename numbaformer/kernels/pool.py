"""A pool of memory blocks in size classes, so that a warm training step allocates nothing."""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, Generic, TypeVar

Block = TypeVar("Block")

_SMALLEST = 512
_CLASSES_PER_DOUBLING = 8
_SHARED_FROM = 1 << 14  # bytes. Smaller classes keep blocks of their own, since sharing them saves nothing
_NEAR = 1.3  # times a request, up to which any idle block serves it
_CHEAP = 1 << 18  # bytes, up to which a block wastes too little to be held back
_PASSING = 3  # short-lived buffers of one size that a layer may have at once
_PLENTY = 0.2  # of the pool. With so much idle, a larger batch than this one has been through it

GIVE_BACK: Any = property(attrgetter("give_back"))
"""A borrower's `__del__`: it calls the borrower's `give_back`, which is `partial(shelf.append, block)`.

That runs no Python code. Python would handle a Ctrl-C in any that ran, and it ignores what `__del__` raises.
"""


@lru_cache(maxsize=256)
def size_class(size: int) -> int:
    """`size` bytes rounded up by at most an eighth, so that batches of similar sizes share blocks."""
    step = max(_SMALLEST, (1 << size.bit_length()) // (2 * _CLASSES_PER_DOUBLING))
    return max(step, -(-size // step) * step)


class Pool(Generic[Block]):
    """Lends blocks. The borrower appends a block to the shelf that came with it, to give it back.

    Batch sizes vary, and each must not keep a set of blocks of its own. So a small request may borrow a
    larger block, and a block that is too small is replaced by one that fits.
    """

    def __init__(
        self, allocate: Callable[[int], Block], free: Callable[[Block], None] = lambda _: None
    ) -> None:
        self._allocate, self._free = allocate, free
        self._shelves: dict[int, list[Block]] = {}
        self._choices: dict[int, list[tuple[list[Block], bool]]] = {}  # the shelves that can serve each class
        self.reserved = 0  # bytes, lent or not

    def take(self, size: int) -> tuple[Block, list[Block]]:
        """A block of at least `size` bytes, and its shelf."""
        size = size_class(size)
        for shelf, wastes_little in self._choices.get(size) or self._shelves_for(size):
            # Each layer's short-lived buffers would come back for the last blocks, and have to get new ones.
            if shelf and (wastes_little or len(shelf) > _PASSING or self.idle > _PLENTY * self.reserved):
                return shelf.pop(), shelf
        least = max(size // 2, _SHARED_FROM)
        if outgrown := [other for other, shelf in self._shelves.items() if shelf and least < other < size]:
            self._discard(max(outgrown))
        block = self._allocate(size)
        self.reserved += size
        if size not in self._shelves:
            self._shelves[size] = []
            self._choices.clear()
        return block, self._shelves[size]

    def release(self) -> bool:
        """Free every idle block, and say whether there were any."""
        before = self.reserved
        for size, shelf in self._shelves.items():
            while shelf:
                self._discard(size)
        return self.reserved < before

    @property
    def idle(self) -> int:
        """Bytes that are not lent."""
        return sum(size * len(shelf) for size, shelf in self._shelves.items())

    def _shelves_for(self, size: int) -> list[tuple[list[Block], bool]]:
        most = 3 * size if size > _SHARED_FROM else size
        self._choices[size] = [
            (self._shelves[other], other <= max(_NEAR * size, _CHEAP))
            for other in sorted(self._shelves)
            if size <= other <= most
        ]
        return self._choices[size]

    def _discard(self, size: int) -> None:
        self.reserved -= size
        self._free(self._shelves[size].pop())
