"""Decoding without Python between the kernels.

From one token to the next, a pass of the model makes the same launches on the same buffers. Only indices
differ: the ids, the positions, and the rows of the cache and the memory. So while the count of sequences
stays the same, a pass is recorded, and repeated with new indices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbaformer import nn
from numbaformer.core.decoding import Decoding
from numbaformer.core.layout import Integers, Layout
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.kernels.protocol import Buffer, Spans
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.own import made_of
from numbaformer.models.seq2seq import Seq2Seq

_REPEATABLE = {  # these do all their work in kernels, and the same work for every token
    *(Seq2Seq, LanguageModel, nn.Embedding, nn.Stack, nn.Block, nn.SelfAttention, nn.CrossAttention),
    *(nn.FeedForward, nn.Linear, nn.LayerNorm, nn.RMSNorm),
}


def is_repeatable(model: Seq2Seq | LanguageModel) -> bool:
    return made_of(model, lambda kind: kind in _REPEATABLE)


class _Pass(NamedTuple):
    """It holds no tensor, which would refer to the run, and keep the cache until the garbage is collected."""

    recording: Any
    limits: tuple[int, int]  # the shortest tables that its ids and its positions were checked against
    ids: Buffer
    layout: Layout
    cache_indices: tuple[Buffer, Buffer, Buffer]  # the new rows, every sequence's rows, and their spans
    memories: dict[Layout, Spans]
    result: Buffer


class Repeating(Decoding):
    """With a model that is not `repeatable`, or a back end that cannot record, every pass is made afresh.

    Only the CPU records, and its buffers are arrays, so new indices are written straight into them.
    """

    def __init__(self, device: str, precision: str, reserve: int, repeatable: bool) -> None:
        super().__init__(device, precision, reserve)
        self.record_launches = getattr(self.backend, "record", None) if repeatable else None
        self._counts: dict[str, int] = {}  # of sequences, in the last pass of each precision
        self._recorded: dict[str, _Pass] = {}

    def step(self, ids: Integers, forward: Callable[[Tokens], Tensor]) -> Tensor:
        """`forward` on one new token a sequence. The next step may overwrite the result."""
        precision, count = self.backend.precision, len(ids)
        steady, self._counts[precision] = self._counts.get(precision, count) == count, count
        if steady and (result := self._repeated(ids)):
            return result
        self._recorded.pop(precision, None)
        tokens = self.packed_tokens(ids, np.ones(count, np.int64))
        if self._moving:
            self._recorded.clear()
        if self.record_launches is None or self._moving or not steady:
            return forward(tokens)
        with self.record_launches() as recording:
            result = forward(tokens)
        limits = tokens.limit, tokens.layout.limit
        cache = self._new_rows, self._key_rows, self._spans.bounds
        self._recorded[precision] = _Pass(
            recording, limits, tokens.indices.values, tokens.layout, cache, self._memory_spans, result.data
        )
        return result

    def _repeated(self, ids: Integers) -> Tensor | None:
        """The recorded scratch memory is enough: a sequence continues a recorded one, and has its memory.

        The weights have just flushed the processor's cache, so each different NumPy call costs dearly.
        """
        last, past = self._recorded.get(self.backend.precision), self._lengths
        if last is None or past is None or not last.recording.is_current():
            return None
        new_rows, key_rows, spans = last.cache_indices
        (count, room), listed = self._histories.shape, ids.tolist()
        if not (
            len(listed) == count == len(new_rows)
            and len(key_rows) == count * room
            and self._logged + count <= self._capacity
            and 0 <= min(listed) <= max(listed) < last.limits[0]
            and max(past.tolist()) < min(room, last.limits[1])
        ):
            return None
        rows = np.arange(count)
        last.ids[:], last.layout.positions.values[:] = ids, past
        new_rows[:] = self._histories[rows, past] = rows + self._logged
        key_rows[:] = self._histories.ravel()
        spans[:, 1] = self._lengths = past + 1
        for memory, own in last.memories.items():
            own.bounds[:] = memory.spans.bounds[self._origins]
        self._logged += count
        last.recording.repeat()
        return Tensor(self, last.layout, last.result)
