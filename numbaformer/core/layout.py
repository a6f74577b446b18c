"""Batches without padding: sequences lie end to end, and a layout says where each one starts."""

import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.kernels.protocol import UNLIMITED, Backend, Buffer, Indices, Spans

Integers: TypeAlias = NDArray[np.integer[Any]]
Sequences: TypeAlias = Sequence[Sequence[int] | NDArray[Any]] | NDArray[Any]
"""A batch. Each sequence is ids, or a `[length, features]` array of floats."""


class Paired(list[int]):
    """One sequence that holds two texts. The second starts at the index `second`."""

    def __init__(self, ids: Iterable[int], second: int) -> None:
        super().__init__(ids)
        self.second = second


def pack_segments(sequences: Sequences) -> Integers | None:
    """For all the ids end to end, 1 in a second text and 0 elsewhere. None if nothing is `Paired`."""
    if not any(isinstance(ids, Paired) for ids in sequences):
        return None
    seconds = [
        np.arange(len(ids)) >= (ids.second if isinstance(ids, Paired) else len(ids)) for ids in sequences
    ]
    return np.concatenate(seconds).astype(np.int64)


def pack(sequences: Sequences, name: str = "sequences") -> tuple[Integers, Integers]:
    """All the ids end to end, and each sequence's length."""
    try:
        lengths = np.fromiter(map(len, sequences), np.int64)
        if not lengths.any() or isinstance(sequences[0], list):  # three times faster than NumPy on lists
            ids = np.frombuffer(struct.pack(f"{lengths.sum()}q", *chain.from_iterable(sequences)), np.int64)
        else:
            ids = np.concatenate([ids for ids in sequences if len(ids)])
    except (TypeError, ValueError, struct.error) as error:
        raise InputError(f"{name} must be a list of sequences of integers ({error})") from None
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        found = f"{ids.dtype} values" if ids.ndim == 1 else "nested sequences"
        raise InputError(f"{name} must be a list of sequences of integers, but holds {found}")
    return ids, lengths


def holds_rows(sequences: Sequences) -> bool:
    """Whether a batch is rows of floats, and not ids. Its first sequence that is not empty tells."""
    try:
        for sequence in sequences:
            if getattr(sequence, "ndim", 1) > 1:
                return True
            if len(sequence):
                return np.ndim(sequence[0]) > 0
    except (TypeError, ValueError, KeyError):
        pass  # `pack` says what is wrong with it
    return False


def pack_rows(sequences: Sequences, name: str = "sequences") -> tuple[NDArray[np.float32], Integers]:
    """All the rows end to end, `[tokens, features]`, and each sequence's length."""
    arrays = [_as_rows(sequence, f"sequence {index} of {name}") for index, sequence in enumerate(sequences)]
    widths = [array.shape[1] for array in arrays if array.shape[1]]
    if not widths:
        raise InputError(f"{name} must hold rows of at least one feature")
    for index, array in enumerate(arrays):
        if len(array) and array.shape[1] != widths[0]:
            raise InputError(f"sequence {index} of {name} has {array.shape[1]} features, not {widths[0]}")
    rows = np.concatenate([array.reshape(-1, widths[0]) for array in arrays])
    return rows, np.array([len(array) for array in arrays], np.int64)


def _as_rows(sequence: Any, name: str) -> NDArray[np.float32]:
    try:
        array = np.asarray(sequence)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length") from None
    if array.shape == (0,):
        array = np.zeros((0, 0))
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be [length, features] numbers, not {array.dtype} {array.shape}")
    with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is refused
        rows = array.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise InputError(f"row {row} of {name} holds {array[row, column]}, which is not a finite float32")
    return rows


def ranges(starts: Integers | int, counts: Integers) -> Integers:
    """`start, start + 1, ...` for so many numbers from each start, end to end."""
    return np.asarray(np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts))


def stage_rows(backend: Backend, rows: Integers) -> Buffer:
    return backend.stage(rows.astype(np.int32))


def stage_spans(backend: Backend, starts: Integers, lengths: Integers) -> Spans:
    bounds = np.empty((len(lengths), 2), np.int32)
    bounds[:, 0], bounds[:, 1] = starts, lengths
    return Spans(backend.stage(bounds), int(lengths.max(initial=0)))


def stage_indices(backend: Backend, values: Integers, ordered: bool) -> Indices:
    order = None
    if ordered:
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        keys = values.astype(np.uint16) if values.max(initial=0) < 1 << 16 else values
        order = backend.stage(np.argsort(keys, kind="stable").astype(np.int32))
    return Indices(backend.stage(values.astype(np.int32)), order)


class Layout:
    """Which rows of a `[tokens, width]` tensor belong to which sequence.

    `past` counts each sequence's earlier tokens, when decoding. `row_keys` seeds each one's dropout,
    when training.
    """

    def __init__(
        self,
        backend: Backend,
        lengths: Integers,
        past: Integers | None = None,
        row_keys: NDArray[np.uint32] | None = None,
    ) -> None:
        self.lengths = lengths
        self.starts = np.cumsum(lengths) - lengths
        self.tokens = int(lengths.sum())
        self.row_keys = row_keys
        self.host_positions = ranges(0 if past is None else past, lengths)
        self.reach = int(self.host_positions.max(initial=-1)) + 1  # the positions that a table must hold
        self.limit = UNLIMITED  # the shortest table that they have been checked against
        self._backend = backend
        # Staged now, not on first use, so that a batch reaches the device in one piece.
        self.spans = stage_spans(backend, self.starts, lengths)
        self.positions = stage_indices(backend, self.host_positions, row_keys is not None)
        self.dropout_keys: Buffer | None = None
        if row_keys is not None:
            offsets = self.host_positions.astype(np.uint32) * np.uint32(0x2545F491)
            keys = np.repeat(row_keys, lengths) + offsets
            self.dropout_keys = backend.stage(keys.view(np.int32))

    def __len__(self) -> int:
        return len(self.lengths)

    def matches(self, other: "Layout") -> bool:
        return self is other or np.array_equal(self.lengths, other.lengths)

    def sequence_of(self, row: int) -> int:
        return int(np.searchsorted(self.starts + self.lengths, row, side="right"))

    def check_reach(self, limit: int) -> None:
        self.limit = min(self.limit, limit)
        if self.reach > limit:
            longest = self.sequence_of(int(self.host_positions.argmax()))
            raise InputError(f"sequence {longest} has {self.reach} positions, but max_length is {limit}")

    def among(self, chosen: NDArray[np.bool_]) -> "Layout":
        """The same sequences with only the chosen rows."""
        before = np.concatenate([[0], chosen.cumsum()])
        lengths = before[self.starts + self.lengths] - before[self.starts]
        return Layout(self._backend, lengths, row_keys=self.row_keys)

    @cached_property
    def longest_first(self) -> Buffer:
        """The sequences' numbers in that order, on the device."""
        return self._backend.stage(np.argsort(-self.lengths, kind="stable").astype(np.int32))

    @cached_property
    def pooled(self) -> "Layout":
        """The same sequences with one row each."""
        return Layout(self._backend, np.ones(len(self), np.int64), row_keys=self.row_keys)
