"""Decoding without Python between the kernels.

From one token to the next, a pass of the model makes the same launches on the same buffers. Only indices
differ: the ids, the positions, and the cache's rows. So a pass is recorded, and repeated with new indices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numbaformer import nn
from numbaformer.core.decoding import Decoding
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
    indices: list[Buffer]
    result: Buffer


class Repeating(Decoding):
    """With a model that is not `repeatable`, or a back end that cannot record, every pass is made afresh."""

    def __init__(self, device: str, precision: str, reserve: int, repeatable: bool) -> None:
        super().__init__(device, precision, reserve)
        self._record = getattr(self.backend, "record", None) if repeatable else None
        self._recorded: dict[str, _Pass] = {}  # the last pass in each precision
        self._steady = False  # whether the sequences have kept their places since the last pass

    def reorder(self, rows: ArrayLike) -> None:
        before = list(range(len(self._origins)))
        super().reorder(rows)
        self._steady = np.asarray(rows).tolist() == before

    def step(self, tokens: Tokens, forward: Callable[[Tokens], Tensor]) -> Tensor:
        """`forward(tokens)`, for one new token a sequence. The next step may overwrite the result."""
        if self._record is None or self._moving or not self._steady:
            self._recorded.clear()
            return forward(tokens)
        positions, precision = tokens.layout.positions.values, self.backend.precision
        indices = [tokens.indices.values, positions, self._new_rows, self._key_rows, self._spans.bounds]
        if (
            (last := self._recorded.get(precision))
            and all(old.shape == new.shape for old, new in zip(last.indices, indices, strict=True))
            and tokens.within(*last.limits)
            and last.recording.repeat(zip(last.indices, indices, strict=True))
        ):
            self._calls = len(self._states)
            return Tensor(self, tokens.layout, last.result)
        with self._record() as recording:
            result = forward(tokens)
        self._recorded[precision] = _Pass(
            recording, (tokens.limit, tokens.layout.limit), indices, result.data
        )
        return result
