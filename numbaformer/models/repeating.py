"""Decoding without Python between the kernels.

From one token to the next, a pass of the model makes the same launches on the same buffers. Only indices
differ: the ids, the positions, and the rows of the cache and the memory. So while the count of sequences
stays the same, a pass is recorded, and repeated with new indices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbaformer import nn
from numbaformer.core.decoding import Decoding
from numbaformer.core.layout import Layout
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.kernels.protocol import Buffer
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
    memories: list[Layout]
    indices: list[Buffer]
    result: Buffer


class Repeating(Decoding):
    """With a model that is not `repeatable`, or a back end that cannot record, every pass is made afresh."""

    def __init__(self, device: str, precision: str, reserve: int, repeatable: bool) -> None:
        super().__init__(device, precision, reserve)
        self._record = getattr(self.backend, "record", None) if repeatable else None
        self.repeats = self._record is not None
        self._counts: dict[str, int] = {}  # of sequences, in the last pass of each precision
        self._recorded: dict[str, _Pass] = {}

    def step(self, tokens: Tokens, forward: Callable[[Tokens], Tensor]) -> Tensor:
        """`forward(tokens)`, for one new token a sequence. The next step may overwrite the result."""
        precision, count = self.backend.precision, len(tokens.layout)
        steady, self._counts[precision] = self._counts.get(precision) == count, count
        if self._moving:
            self._recorded.clear()
        if steady and (result := self._repeated(tokens)):
            return result
        self._recorded.pop(precision, None)
        if self._record is None or self._moving or not steady:
            return forward(tokens)
        with self._record() as recording:
            result = forward(tokens)
        limits, memories = (tokens.limit, tokens.layout.limit), list(self._memory_spans)
        indices = self._indices(tokens, memories)
        self._recorded[precision] = _Pass(recording, limits, memories, indices, result.data)
        return result

    def _repeated(self, tokens: Tokens) -> Tensor | None:
        """The recorded scratch memory is enough: a sequence continues a recorded one, and has its memory."""
        last = self._recorded.get(self.backend.precision)
        if last is None or not tokens.within(*last.limits):
            return None
        pairs = list(zip(last.indices, self._indices(tokens, last.memories), strict=True))
        if any(old.shape != new.shape for old, new in pairs) or not last.recording.repeat(pairs):
            return None
        self._calls = len(self._states)
        return Tensor(self, tokens.layout, last.result)

    def _indices(self, tokens: Tokens, memories: list[Layout]) -> list[Buffer]:
        rows = self._new_rows, self._key_rows, self._spans.bounds
        spans = (self._spans_in(memory).bounds for memory in memories)
        return [tokens.indices.values, tokens.layout.positions.values, *rows, *spans]
