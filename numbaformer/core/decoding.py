"""The run that feeds a model a few tokens at a time, keeping attention's cache and recurrent states."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.layout import Integers, Layout, stage_spans
from numbaformer.core.run import HostOp, Run
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns, Spans

_ROUNDING = 1e-5  # of the largest result
_SPARE_STEPS = 32  # of a sequence's list of rows, whose shape then seldom changes
_SPARE_ROWS = 256  # of all the lists together, so that a few sequences have more


class LooksAheadError(InputError):
    """An op's result for a token changed when later ones came, so the KV cache is out of date."""


class Separate(Run):
    """Inference in which a user's op sees one sequence at a time, so that none affects another."""

    def on_sequences(
        self, forward: HostOp, inputs: list[Any], layout: Layout, name: str
    ) -> NDArray[np.float32]:
        parts = [forward(own) for own in _by_sequence(inputs, layout) if len(own[0])]
        return np.concatenate(parts) if parts else forward(inputs)


class Decoding(Separate):
    """Each call of `tokens` continues the same sequences, and is followed by one pass of the model.

    An encoder's memory comes from a plain `Run`. Ops find their state by the order of their calls.
    A cache is a log to which each pass appends its tokens, and a sequence is a list of the log's rows. So
    beams share their past, and reordering them moves no key. Past `reserve` rows, the log must move.
    """

    def __init__(self, device: str = "cpu", precision: str = "float32", reserve: int = 0) -> None:
        super().__init__(device, precision)
        self._lengths: Integers | None = None  # tokens so far, for each sequence
        self._histories = np.zeros((0, 0), np.int32)  # each sequence's rows of the log
        self._origins: Integers = np.zeros(0, np.int64)  # which of the first batch's sequences each continues
        self._first_batch = 0
        self._capacity, self._logged = reserve, 0
        self._states: list[Buffer] = []
        self._memory_spans: dict[Layout, Spans] = {}
        self._calls = 0
        self._passes = 0
        self._host_calls = 0
        self._seen: list[
            list[list[Any]]
        ] = []  # by a user's op and by sequence: its inputs so far, and its result

    def reorder(self, rows: ArrayLike) -> None:
        """Go on with these sequences only, in this order. A row may appear more than once."""
        chosen = np.asarray(rows)
        count = 0 if self._lengths is None else len(self._lengths)
        fits = chosen.ndim == 1 and (
            not chosen.size or (chosen.dtype.kind in "iu" and 0 <= chosen.min() <= chosen.max() < count)
        )
        if self._lengths is None or not fits:
            raise InputError(f"reorder takes a list of rows below {count}, not {chosen}")
        chosen = chosen.astype(np.int64)
        self._lengths = self._lengths[chosen]
        self._histories, self._origins = self._histories[chosen], self._origins[chosen]
        self._seen = [[sequences[row] for row in chosen] for sequences in self._seen]

    def layout(self, lengths: Integers) -> Layout:
        if self._lengths is None:
            self._lengths, self._histories = np.zeros_like(lengths), np.zeros((len(lengths), 0), np.int32)
            self._origins, self._first_batch = np.arange(len(lengths)), len(lengths)
        past = self._lengths
        if len(lengths) != len(past):
            raise InputError(f"{len(past)} sequences are being decoded, but {len(lengths)} were given")
        if self._calls != len(self._states):
            raise InputError("a decoding run needs one whole pass of the model after each batch of tokens")
        self._lengths, self._calls, self._memory_spans = past + lengths, 0, {}
        self._passes, self._host_calls = self._passes + 1, 0
        layout = self._current = Layout(self.backend, lengths, past)
        new_rows = np.arange(self._logged, self._logged + layout.tokens, dtype=np.int32)
        self._logged += layout.tokens
        self._moving = self._logged > self._capacity
        if self._moving:
            self._capacity = 2 * self._logged
        if layout.reach > self._histories.shape[1]:
            room = layout.reach + max(_SPARE_STEPS, _SPARE_ROWS // len(lengths))
            self._histories = np.pad(self._histories, ((0, 0), (0, room - self._histories.shape[1])))
        self._histories[np.repeat(np.arange(len(lengths)), lengths), layout.host_positions] = new_rows
        count, room = self._histories.shape
        self._new_rows, self._key_rows = map(self.backend.stage, (new_rows, self._histories.ravel()))
        self._spans = stage_spans(self.backend, np.arange(count) * room, self._lengths)._replace(longest=room)
        return layout

    def extend(self, new: Columns, layout: Layout) -> tuple[Columns, Spans, Buffer | None]:
        """Append keys and values to the calling op's cache. Gives all the keys, as `Attention` takes them."""
        log = self._log(new.width, layout)
        self.backend.copy_rows(new, None, log, self._new_rows)
        return (new, layout.spans, None) if self._passes == 1 else (log, self._spans, self._key_rows)

    @contextmanager
    def resume(self, states: list[Buffer], layout: Layout) -> Iterator[list[Buffer]]:
        """Gives each sequence's last states, or zeros. The block then fills `states` for the new tokens."""
        backend, logs = self.backend, [self._log(each.shape[1], layout) for each in states]
        assert self._lengths is not None
        past = self._lengths - layout.lengths
        started, rows = np.flatnonzero(past), np.full(len(past), -1, np.int32)
        rows[started] = self._histories[started, past[started] - 1]
        staged, lasts = backend.stage(rows), [backend.empty((len(past), log.width)) for log in logs]
        for log, last in zip(logs, lasts, strict=True):
            backend.copy_rows(log, staged, Columns(last, 0, log.width), None)
        yield lasts
        for log, new in zip(logs, states, strict=True):
            backend.copy_rows(Columns(new, 0, log.width), None, log, self._new_rows)

    def recall(
        self, project: Callable[[], Buffer], width: int, layout: Layout, memory: Layout
    ) -> tuple[Buffer, Spans]:
        """The memory's keys and values, projected on the first pass only. Beams share them."""
        state = self._states[self._state(project, width, layout)]
        if len(memory) != self._first_batch or state.shape[0] != memory.tokens:
            raise InputError("the memory must have a sequence for each of the first batch's, and not change")
        if memory not in self._memory_spans:
            starts, lengths = memory.starts[self._origins], memory.lengths[self._origins]
            self._memory_spans[memory] = stage_spans(self.backend, starts, lengths)
        return state, self._memory_spans[memory]

    def on_sequences(
        self, forward: HostOp, inputs: list[Any], layout: Layout, name: str
    ) -> NDArray[np.float32]:
        """The op gets each sequence's earlier tokens again, and must give for them what it gave before."""
        if layout is not self._current or not layout.tokens:
            return super().on_sequences(forward, inputs, layout, name)
        if self._host_calls == len(self._seen):
            self._seen.append([[] for _ in range(len(layout))])
        seen, self._host_calls, results = self._seen[self._host_calls], self._host_calls + 1, []
        for row, new in enumerate(_by_sequence(inputs, layout)):
            if not len(new[0]):
                continue
            *earlier, before = seen[row] or [*(part[:0] for part in new), np.zeros((0, 1))]
            whole = [np.concatenate(parts) for parts in zip(earlier, new, strict=True)]
            out = forward([part.copy() for part in whole])
            if abs(out[: len(before)] - before).max(initial=0) > _ROUNDING * abs(before).max(initial=0):
                raise LooksAheadError(
                    f"{name} looks at later tokens, so each new one needs a whole pass in a plain Run"
                )
            seen[row] = [*whole, out]
            results.append(out[len(before) :])
        return np.concatenate(results)

    def _log(self, width: int, layout: Layout) -> Columns:
        backend = self.backend
        index = self._state(lambda: backend.empty((self._capacity, width)), width, layout)
        if (old := self._states[index]).shape[0] < self._capacity:
            self._states[index] = backend.empty((self._capacity, width))
            backend.copy_rows(Columns(old, 0, width), None, Columns(self._states[index], 0, width), None)
        return Columns(self._states[index], 0, width)

    def _state(self, create: Callable[[], Buffer], width: int, layout: Layout) -> int:
        index, self._calls = self._calls, self._calls + 1
        if self._passes == 1:
            self._states.append(create())
        if layout is not self._current or index >= len(self._states) or self._states[index].shape[1] != width:
            raise InputError("a decoding run needs the same model, once, on each new batch of tokens")
        return index


def _by_sequence(arrays: list[Any], layout: Layout) -> Iterator[list[Any]]:
    for start, length in zip(layout.starts, layout.lengths, strict=True):
        yield [array[start : start + length] for array in arrays]
