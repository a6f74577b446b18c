"""The KV cache: what a decoder keeps of earlier tokens, so that each is computed once.

Each layer has a buffer with a *slot* for each token's keys and values. A sequence is a row of the *block
table*, which lists its tokens' slots in order, as in PagedAttention with blocks of one token. So forked
sequences share their past, and nothing is copied when one joins, forks or leaves.

Where a model's weights are quantised, the back end may hold its keys and values in 16 bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.layout import Integers, ranges, stage_rows
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend, Buffer, Columns, Int16Cache, Spans

_QUANTISED = "int8", "int4"
_VACANT = -1  # the length of a row of the block table that no sequence has
_ROW_HEADROOM = 32  # tokens in each row of the block table, whose shape then seldom changes
_TABLE_HEADROOM = 256  # tokens in all its rows together, so that a few sequences have more


class Appended(NamedTuple):
    """The new tokens of one pass of the model."""

    sequences: Integers
    past: Integers  # for each sequence, how many tokens came before
    counts: Integers  # and how many are new
    slots: Integers  # for each new token


class Past(NamedTuple):
    """The keys and values that attention reads."""

    pairs: Columns
    spans: Spans
    rows: Buffer | None = None
    is_int16: bool = False

    def rounded(self, backend: Backend, head_size: int) -> "Past":
        """A copy in 16 bits, if the weights are quantised and that is smaller. `pairs` must be in order."""
        int16, (tokens, _), width = int16_of(backend), self.pairs.buffer.shape, self.pairs.width
        if int16 is None or (int16_width := int16.width(width // (2 * head_size), head_size)) >= width:
            return self
        stored, rows = backend.empty((tokens, int16_width)), stage_rows(backend, np.arange(tokens))
        int16.store(self.pairs, head_size, stored, rows)
        return Past(Columns(stored, 0, width), self.spans, rows, is_int16=True)


def int16_of(backend: Backend) -> Int16Cache | None:
    return backend.int16_cache if backend.precision in _QUANTISED else None


@dataclass
class Memory:
    """One cross-attention layer's keys and values. A source's rows lie together, and its beams share them."""

    pairs: Columns  # a row for each source token
    rows: Buffer | None  # 0, 1, 2, ..., if the pairs are in 16 bits
    bounds: Integers  # [sequences, 2]: first row, length
    longest: int


class KVCache:
    """Sequences are known by the numbers that `admit` and `fork` give. `reserve` counts the first slots."""

    def __init__(self, reserve: int = 0) -> None:
        self.capacity = reserve
        self.block_table = np.zeros((0, 0), np.int32)  # [sequences, tokens]
        self.lengths = np.zeros(0, np.int64)
        self.layers: list[Buffer] = []  # [capacity, width]: keys beside values, or a recurrent state
        self.host_layers: list[NDArray[np.float32]] = []  # the same for custom ops' inputs and results
        self.is_recurrent = False  # whether any of the layers is such a state
        self.memories: list[Memory] = []
        self.version = 0  # changes when a buffer is replaced, which outdates a captured graph
        self._int16: Int16Cache | None = None
        self._free_slots = np.arange(reserve, dtype=np.int32)

    def admit(self, count: int) -> Integers:
        """New, empty sequences."""
        if (lacking := count - int(np.count_nonzero(self.lengths == _VACANT))) > 0:
            self.lengths = np.pad(self.lengths, (0, lacking), constant_values=_VACANT)
            self.block_table = np.pad(self.block_table, ((0, lacking), (0, 0)))
            for memory in self.memories:
                memory.bounds = np.pad(memory.bounds, ((0, lacking), (0, 0)))
        sequences = np.flatnonzero(self.lengths == _VACANT)[:count]
        self.lengths[sequences] = 0
        return sequences

    def append(self, sequences: ArrayLike, counts: Integers | None = None) -> Appended:
        """Give each sequence slots for so many more tokens, or for one. A pass of the model fills them."""
        rows = self._checked(sequences, distinct=True)
        past = self.lengths[rows]
        if counts is not None and len(counts) != len(rows):
            raise InputError(f"{len(rows)} sequences are being decoded, but {len(counts)} were given")
        lengths = past + (1 if counts is None else counts)
        if (missing := lengths.max(initial=0) - self.block_table.shape[1]) > 0:
            headroom = max(_ROW_HEADROOM, _TABLE_HEADROOM // len(rows))
            self.block_table = np.pad(self.block_table, ((0, 0), (0, missing + headroom)))
            self.version += 1
        places = (rows, past) if counts is None else (np.repeat(rows, counts), ranges(past, counts))
        self.block_table[places] = slots = self._take_slots(len(places[0]))
        self.lengths[rows] = lengths
        return Appended(rows, past, lengths - past, slots)

    def fork(self, sequences: ArrayLike) -> Integers:
        """A new sequence with the past of each of these. One may be named more than once."""
        parents = self._checked(sequences)
        children = self.admit(len(parents))
        tables: list[Integers] = [self.lengths, self.block_table, *(each.bounds for each in self.memories)]
        for table in tables:
            table[children] = table[parents]
        return children

    def truncate(self, sequences: ArrayLike, lengths: ArrayLike) -> None:
        """Keep only so many of each sequence's first tokens."""
        rows, kept = self._checked(sequences), np.asarray(lengths)
        if kept.dtype.kind not in "iu" or kept.shape not in ((), rows.shape) or (kept < 0).any():
            raise InputError(f"truncate takes a length of at least 0 for each sequence, not {kept}")
        self.lengths[rows] = np.minimum(self.lengths[rows], kept)

    def free(self, sequences: ArrayLike) -> None:
        """Their numbers, and the slots that no other sequence shares, will be used again."""
        self.lengths[self._checked(sequences)] = _VACANT

    def int16_for(self, backend: Backend) -> Int16Cache | None:
        """The first back end to fill the cache chooses its type: a draft in int8 shares a float32 model's."""
        if not self.layers:
            self._int16 = int16_of(backend)
        return self._int16

    def layer(self, backend: Backend, index: int, width: int) -> Buffer:
        """The buffer of the model's `index`th layer that keeps anything, made or enlarged if need be."""
        if index == len(self.layers):
            self.layers.append(backend.empty((self.capacity, width)))
        if (old := self.layers[index]).shape[0] < self.capacity:
            self.layers[index] = new = backend.empty((self.capacity, old.shape[1]))
            backend.copy_rows(Columns.of(old), None, Columns.of(new), None)
        return self.layers[index]

    def host_layer(self, index: int, width: int) -> NDArray[np.float32]:
        if index == len(self.host_layers):
            self.host_layers.append(np.zeros((0, width), np.float32))
        if lacking := self.capacity - len(self.host_layers[index]):
            self.host_layers[index] = np.pad(self.host_layers[index], ((0, lacking), (0, 0)))
        return self.host_layers[index]

    def add_memory(
        self, backend: Backend, index: int, sequences: Integers, new: Past, lengths: Integers
    ) -> None:
        """Give new sequences their sources' keys and values, and drop those that no sequence has."""
        bounds, kept = np.zeros((len(self.lengths), 2), np.int64), 0
        pairs, rows = new.pairs, new.rows
        others = np.setdiff1d(np.flatnonzero(self.lengths >= 0), sequences)
        if len(others) and index < len(self.memories):  # their sources go first in a new buffer
            old, (tokens, width) = self.memories[index], pairs.buffer.shape
            sources, owners = np.unique(old.bounds[others], axis=0, return_inverse=True)
            starts, counts = sources.T
            bounds[others] = np.stack([counts.cumsum() - counts, counts], 1)[owners.ravel()]
            kept = int(counts.sum())
            both = backend.empty((kept + tokens, width))
            old_rows = stage_rows(backend, ranges(starts, counts))
            backend.copy_rows(Columns.of(old.pairs.buffer), old_rows, Columns.of(both), None)
            new_rows = stage_rows(backend, kept + np.arange(tokens))
            backend.copy_rows(Columns.of(pairs.buffer), None, Columns.of(both), new_rows)
            pairs = pairs._replace(buffer=both)
            rows = stage_rows(backend, np.arange(kept + tokens)) if new.is_int16 else None
        bounds[sequences] = np.stack([kept + lengths.cumsum() - lengths, lengths], 1)
        self.memories[index : index + 1] = [Memory(pairs, rows, bounds, int(bounds[:, 1].max(initial=0)))]
        self.version += 1

    def _take_slots(self, count: int) -> Integers:
        """Nothing counts references. When the free slots run out, one sweep finds all that are unused."""
        if count > len(self._free_slots):
            used = np.zeros(self.capacity, bool)
            used[self.block_table[np.arange(self.block_table.shape[1]) < self.lengths[:, None]]] = True
            if (needed := int(np.count_nonzero(used)) + count) > self.capacity * 3 // 4:
                used = np.pad(used, (0, 2 * needed - self.capacity))
                self.capacity, self.version = len(used), self.version + 1
            self._free_slots = np.flatnonzero(~used).astype(np.int32)
        slots, self._free_slots = self._free_slots[:count], self._free_slots[count:]
        return slots

    def _checked(self, sequences: ArrayLike, distinct: bool = False) -> Integers:
        rows = np.asarray(sequences)
        if rows.shape == (0,):
            return rows.astype(np.int64)
        if rows.ndim == 1 and rows.dtype.kind in "iu":
            listed = rows.tolist()
            if distinct and len(set(listed)) < len(listed):
                raise InputError(f"a step takes each sequence once, not {rows}")
            if (
                min(listed) >= 0
                and max(listed) < len(self.lengths)
                and _VACANT not in self.lengths[rows].tolist()
            ):
                return rows
        raise InputError(f"the KV cache has the sequences {np.flatnonzero(self.lengths >= 0)}, not {rows}")
