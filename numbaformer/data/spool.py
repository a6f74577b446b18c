"""Going over text more than once without holding it, or reading its files again."""

import marshal
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Generic, TypeVar

Item = TypeVar("Item")

IN_MEMORY = 1 << 20  # bytes


def scratch_file(owner: object, near: Path | None) -> IO[bytes]:
    """A file with no name, which ends with its owner or its process. A small one never reaches the disk.

    It is on the disk that `near` is on or will be, since the usual place for such files may be in memory.
    """
    places = [] if near is None else [near, *near.absolute().parents]
    nearest = next((str(place) for place in places if os.path.isdir(place)), None)
    file = SpooledTemporaryFile(IN_MEMORY, dir=nearest)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def in_blocks(items: Iterable[Item], count: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while block := list(islice(rest, count)):
        yield block


class Spool(Generic[Item]):
    """Blocks of strings, numbers or plain tuples, written once and read in order any number of times."""

    def __init__(self, blocks: Iterable[list[Item]], near: Path | None = None) -> None:
        self._file, self._sizes, self._count = scratch_file(self, near), list[int](), 0
        self._withheld: set[int] = set()
        for block in blocks:
            self._sizes.append(self._file.write(marshal.dumps(block)))
            self._count += len(block)

    def __len__(self) -> int:
        return self._count - len(self._withheld)

    def __iter__(self) -> Iterator[Item]:
        for block in self.blocks():
            yield from block

    def blocks(self) -> Iterator[list[Item]]:
        place = first = 0
        for size in self._sizes:
            self._file.seek(place)
            block = marshal.loads(self._file.read(size))
            if kept := [item for i, item in enumerate(block, first) if i not in self._withheld]:
                yield kept
            place, first = place + size, first + len(block)

    def withhold(self, indices: set[int]) -> "Spool[Item]":
        """Move these items to a spool of their own."""
        held = Spool([[item for i, item in enumerate(self) if i in indices]])
        self._withheld = indices
        return held

    def drop(self, is_unwanted: Callable[[Item], bool]) -> None:
        withheld, self._withheld = self._withheld, set()  # so that the places count every item
        self._withheld = withheld | {i for i, item in enumerate(self) if is_unwanted(item)}
