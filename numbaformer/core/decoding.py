"""The run that feeds a model a few tokens at a time, and keeps the earlier ones in a KV cache."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.kv_cache import Appended, KVCache, Past
from numbaformer.core.layout import Integers, Layout, stage_spans
from numbaformer.core.run import Run
from numbaformer.core.tensor import HostOp
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns, Spans

_ROUNDING = 1e-5  # of the largest result
_SAME_MODEL = "a decoding run needs the same model, once, on each new batch of tokens"


class LooksAheadError(InputError):
    """An op's result for a token changed when later ones came, so the KV cache is out of date."""


class Separate(Run):
    """Inference in which a custom op sees one sequence at a time, so that none affects another."""

    def on_sequences(
        self, forward: HostOp, inputs: list[Any], layout: Layout, name: str
    ) -> NDArray[np.float32]:
        spans = zip(layout.starts, layout.lengths, strict=True)
        parts = [forward([x[start : start + length] for x in inputs]) for start, length in spans if length]
        return np.concatenate(parts) if parts else forward(inputs)


class CacheIndices(NamedTuple):
    """On the device, where one pass finds its sequences in the KV cache."""

    slots: Buffer  # of the new tokens
    block_table: Buffer  # the sequences' rows of it, end to end
    spans: Spans  # where each lies in those rows
    memory_spans: list[Spans]


class Decoding(Separate):
    """Each call of `tokens` continues the same sequences, and is followed by one pass of the model.

    An encoder's memory comes from a plain `Run`. Ops find their part of the cache by the order of their
    calls.
    """

    def __init__(self, device: str = "cpu", precision: str = "float32", cache: KVCache | None = None) -> None:
        super().__init__(device, precision)
        self.cache = cache or KVCache()
        self._sequences: Integers | None = None
        self._calls = Counter[str]()  # in this pass, by the kind of thing that they keep
        self._sources: list[Integers] = []  # the lengths in each memory that was last projected

    def reorder(self, rows: ArrayLike) -> None:
        """Go on with these sequences only, in this order. A row may appear more than once."""
        chosen, old = np.asarray(rows), self._sequences
        count = 0 if old is None else len(old)
        fits = not chosen.size or (chosen.dtype.kind in "iu" and 0 <= chosen.min() <= chosen.max() < count)
        if old is None or chosen.ndim != 1 or not fits:
            raise InputError(f"reorder takes a list of rows below {count}, not {chosen}")
        self._sequences = self.cache.fork(old[chosen.astype(np.int64)])
        self.cache.free(old)

    def layout(self, lengths: Integers) -> Layout:
        if self._sequences is None:
            self._sequences = self.cache.admit(len(lengths))
            return self.begin(self.cache.append(self._sequences, lengths), is_first=True)
        if self._calls["layers"] != len(self.cache.layers):
            raise InputError("a decoding run needs one whole pass of the model after each batch of tokens")
        return self.begin(self.cache.append(self._sequences, lengths))

    def begin(self, new: Appended, is_first: bool = False) -> Layout:
        """Start a pass over tokens that have their slots. In its sequences' first, memories are projected."""
        backend, cache, room = self.backend, self.cache, self.cache.block_table.shape[1]
        if new.counts.max(initial=1) > 1:  # it will not be replayed, and its attention copies all these slots
            room = int((new.past + new.counts).max())
        self._new, self._is_first, self._layout = new, is_first, Layout(backend, new.counts, new.past)
        self._calls.clear()
        spans = stage_spans(backend, np.arange(len(new.sequences)) * room, new.past + new.counts)
        self.indices = CacheIndices(
            backend.stage(new.slots),
            backend.stage(cache.block_table[new.sequences, :room].ravel()),
            spans._replace(longest=room),  # which sizes scratch memory, so a replay has enough as they grow
            [] if is_first else [self._memory_spans(index) for index in range(len(cache.memories))],
        )
        return self._layout

    def extend(self, new: Columns, head_size: int, layout: Layout) -> Past:
        """Store new tokens' keys and values. Gives all the sequences', as `Attention` takes them."""
        indices, int16 = self.indices, self.cache.int16_for(self.backend)
        int16_width = int16.width(new.width // (2 * head_size), head_size) if int16 else new.width
        if int16 and int16_width < new.width:
            stored = self._layer(int16_width, layout)
            int16.store(new, head_size, stored.buffer, indices.slots)
            # A first pass sees them rounded too, so that a prompt gives the same bits whole or in chunks.
            return Past(stored._replace(width=new.width), indices.spans, indices.block_table, is_int16=True)
        stored = self._layer(new.width, layout)
        self.backend.copy_rows(new, None, stored, indices.slots)
        return Past(new, layout.spans) if self._is_first else Past(stored, indices.spans, indices.block_table)

    @contextmanager
    def resume(self, states: list[Buffer], layout: Layout) -> Iterator[list[Buffer]]:
        """Gives each sequence's last recurrent states, or zeros. The block then fills `states`."""
        backend, sequences, past = self.backend, self._new.sequences, self._new.past
        self.cache.is_recurrent = True
        layers = [self._layer(each.shape[1], layout) for each in states]
        slots = np.full(len(past), -1, np.int32)
        slots[past > 0] = self.cache.block_table[sequences[past > 0], past[past > 0] - 1]
        staged, lasts = backend.stage(slots), [backend.empty((len(past), layer.width)) for layer in layers]
        for layer, last in zip(layers, lasts, strict=True):
            backend.copy_rows(layer, staged, Columns.of(last), None)
        yield lasts
        for layer, new in zip(layers, states, strict=True):
            backend.copy_rows(Columns.of(new), None, layer, self.indices.slots)

    def recall(self, project: Callable[[], Buffer], head_size: int, layout: Layout, memory: Layout) -> Past:
        """Cross-attention's keys and values, which are projected in a sequence's first pass only."""
        index, cache = self._count("memories", layout), self.cache
        if self._is_first and len(memory) == len(layout):
            new = Past(Columns.of(project()), memory.spans).rounded(self.backend, head_size)
            cache.add_memory(self.backend, index, self._new.sequences, new, memory.lengths)
            self._sources[index : index + 1] = [memory.lengths]
            spans = self._memory_spans(index)
        elif (
            self._is_first
            or index >= len(self._sources)
            or not np.array_equal(self._sources[index], memory.lengths)
        ):
            raise InputError("the memory must have a sequence for each of the first batch's, and not change")
        else:
            spans = self.indices.memory_spans[index]
        kept = cache.memories[index]
        return Past(kept.pairs, spans, kept.rows, is_int16=kept.rows is not None)

    def on_sequences(
        self, forward: HostOp, inputs: list[Any], layout: Layout, name: str
    ) -> NDArray[np.float32]:
        """The op gets each sequence's earlier tokens again, and must give for them what it gave before."""
        if layout is not self._layout or not layout.tokens:
            return super().on_sequences(forward, inputs, layout, name)
        new, results = self._new, []
        *kept, output_index = [self._count("host layers", layout) for _ in range(len(inputs) + 1)]
        stored = [self.cache.host_layer(index, x.shape[1]) for index, x in zip(kept, inputs, strict=True)]
        for layer, x in zip(stored, inputs, strict=True):
            layer[new.slots] = x
        for sequence, past, count in zip(new.sequences, new.past, new.counts, strict=True):
            if not count:
                continue
            slots = self.cache.block_table[sequence, : past + count]
            out = forward([layer[slots] for layer in stored])
            outputs = self.cache.host_layer(output_index, out.shape[1])
            before = outputs[slots[:past]]
            outputs[slots[past:]] = out[past:]
            if abs(out[:past] - before).max(initial=0) > _ROUNDING * abs(before).max(initial=0):
                raise LooksAheadError(
                    f"{name} looks at later tokens, so each new one needs a whole pass in a plain Run"
                )
            results.append(out[past:])
        return np.concatenate(results)

    def _layer(self, width: int, layout: Layout) -> Columns:
        index, layers = self._count("layers", layout), self.cache.layers
        fits = layers[index].shape[1] == width if index < len(layers) else self._is_first
        if not fits:
            raise InputError(_SAME_MODEL)
        return Columns.of(self.cache.layer(self.backend, index, width))

    def _memory_spans(self, index: int) -> Spans:
        memory = self.cache.memories[index]
        return Spans(self.backend.stage(memory.bounds[self._new.sequences].astype(np.int32)), memory.longest)

    def _count(self, kind: str, layout: Layout) -> int:
        if layout is not self._layout:
            raise InputError(_SAME_MODEL)
        self._calls[kind] += 1
        return self._calls[kind] - 1
