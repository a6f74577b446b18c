"""The run that feeds a model a few tokens at a time, with attention's keys and values cached."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.layout import Integers, Layout, stage_spans
from numbaformer.core.run import Run
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns, Spans

_SMALLEST_CAPACITY = 16


class Decoding(Run):
    """Each call of `tokens` continues the same sequences, and is followed by one pass of the model.

    An encoder's memory comes from a plain `Run`. Attention ops find their state by the order of their
    calls. A self-attention's cache gives every sequence `capacity` rows.
    """

    def __init__(self, device: str = "cpu", precision: str = "float32") -> None:
        super().__init__(device, precision)
        self._lengths: Integers | None = None  # tokens so far, for each sequence
        self._slots: Integers = np.zeros(0, np.int64)  # where each sequence lies in the caches
        self._origins: Integers = self._slots  # which of the first batch's sequences each one continues
        self._first_batch = 0
        self._capacity = 0
        self._states: list[Buffer] = []
        self._calls = 0
        self._passes = 0

    def reorder(self, rows: ArrayLike) -> None:
        """Go on with these sequences only, in this order. A row may appear more than once."""
        chosen = np.asarray(rows)
        count = 0 if self._lengths is None else len(self._lengths)
        if self._lengths is None or chosen.ndim != 1 or not np.isin(chosen, np.arange(count)).all():
            raise InputError(f"reorder takes a list of rows below {count}, not {chosen}")
        chosen = chosen.astype(np.int64)
        self._lengths = self._lengths[chosen]
        self._slots, self._origins = self._slots[chosen], self._origins[chosen]

    def layout(self, lengths: Integers) -> Layout:
        if self._lengths is None:
            self._lengths = np.zeros_like(lengths)
            self._slots = self._origins = np.arange(len(lengths))
            self._first_batch = len(lengths)
        past = self._lengths
        if len(lengths) != len(past):
            raise InputError(f"{len(past)} sequences are being decoded, but {len(lengths)} were given")
        if self._calls != len(self._states):
            raise InputError("a decoding run needs one whole pass of the model after each batch of tokens")
        self._lengths, self._calls = past + lengths, 0
        self._passes += 1
        self._move: tuple[Buffer, Buffer] | None = None
        needed = int(self._lengths.max(initial=0))
        if needed > self._capacity or len(np.unique(self._slots)) < len(past):
            old_rows = self._rows(0, past)
            if needed > self._capacity:
                self._capacity = max(needed, 2 * self._capacity, _SMALLEST_CAPACITY)
            self._slots = np.arange(len(past))
            self._move = old_rows, self._rows(0, past)
        self._new_rows = self._rows(past, lengths)
        self._spans = stage_spans(self.backend, self._slots * self._capacity, self._lengths)
        self._current = Layout(self.backend, lengths, past)
        return self._current

    def extend(self, new: Columns, layout: Layout) -> tuple[Buffer, Spans]:
        """Append keys and values to the calling op's cache, and return all of it."""
        shape = (len(self._slots) * self._capacity, new.width)
        index = self._state(lambda: self.backend.empty(shape), new.width, layout)
        if self._move is not None and self._passes > 1:
            old, self._states[index] = self._states[index], self.backend.empty(shape)
            source, target = Columns(old, 0, new.width), Columns(self._states[index], 0, new.width)
            self.backend.copy_rows(source, self._move[0], target, self._move[1])
        self.backend.copy_rows(new, None, Columns(self._states[index], 0, new.width), self._new_rows)
        return self._states[index], self._spans

    def recall(
        self, project: Callable[[], Buffer], width: int, layout: Layout, memory: Layout
    ) -> tuple[Buffer, Spans]:
        """The memory's keys and values, projected on the first pass only. Beams share them."""
        state = self._states[self._state(project, width, layout)]
        if len(memory) != self._first_batch or state.shape[0] != memory.tokens:
            raise InputError("the memory must have a sequence for each of the first batch's, and not change")
        return state, stage_spans(self.backend, memory.starts[self._origins], memory.lengths[self._origins])

    def _state(self, create: Callable[[], Buffer], width: int, layout: Layout) -> int:
        index, self._calls = self._calls, self._calls + 1
        if self._passes == 1:
            self._states.append(create())
        if layout is not self._current or index >= len(self._states) or self._states[index].shape[1] != width:
            raise InputError("a decoding run needs the same model, once, on each new batch of tokens")
        return index

    def _rows(self, first: Integers | int, counts: Integers) -> Buffer:
        """The cache rows of `counts` positions of each sequence, from `first` on."""
        shift = self._slots * self._capacity + first - (np.cumsum(counts) - counts)
        return self.backend.stage((np.arange(counts.sum()) + np.repeat(shift, counts)).astype(np.int32))
