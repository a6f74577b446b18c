"""Sequences that are made when they are asked for, so that a corpus needs no Python object for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HASHED_AT_ONCE = 8192  # sequences


class Lazy(Sequence[Any]):
    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return self._make(chosen) if isinstance(chosen, int) else list(map(self._make, chosen))


class Packed(Lazy):
    """Sequences that lie end to end in `ids`, which may be mapped from a file. Each stops at its `ends`.

    They may be rows of floats instead. `wrap` makes an item from a sequence's index and its ids.
    """

    def __init__(
        self, ids: NDArray[Any], ends: NDArray[np.int64], wrap: Callable[[int, Any], Any] = lambda _, ids: ids
    ) -> None:
        kind = np.float32 if ids.dtype.kind == "f" else np.int32
        super().__init__(len(ends), lambda i: wrap(i, ids[ends[i - 1] if i else 0 : ends[i]].astype(kind)))
        self.ids, self.ends = ids, ends

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    def separated(self) -> Iterator[NDArray[np.int32]]:
        """All the ids, a part at a time, with -1 after each sequence."""
        for first in range(0, len(self), _HASHED_AT_ONCE):
            start, ends = self.ends[first - 1] if first else 0, self.ends[first : first + _HASHED_AT_ONCE]
            yield np.insert(self.ids[start : ends[-1]].astype(np.int32), ends - start, -1)
