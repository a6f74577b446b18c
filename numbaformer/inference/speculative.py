"""Speculative decoding of one greedy text: a few tokens are drafted cheaply, and then verified together.

A GEMM costs one read of its weights, whether it has one row or a few. Search sees only the verified scores,
so a draft changes how soon they come and nothing else.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.rows import NativeRows
from numbaformer.inference.search import Candidates

LEAST_WEIGHTS = 16_000_000  # fewer may stay in the processor's cache, where reading them is cheap
_DRAFTED = 4  # tokens for each verification
_WASTE = 2  # a rejected token loses about what this many accepted ones gain
_PATIENCE = 3  # rejections that are forgiven at the start


class Drafter(Protocol):
    def draft(self, sequence: Integers, token: int, count: int) -> list[int]:
        """What may follow a sequence of the KV cache and one more token. The cache is left as it was."""


class Int8Drafter:
    """The same model in int8, which reads a quarter of the bytes, on the same KV cache."""

    def __init__(self, target: Decoder) -> None:
        self._decoder = Decoder(target.model, "int8", target.cache)

    def draft(self, sequence: Integers, token: int, count: int) -> list[int]:
        decoder, ids, length = self._decoder, [token], self._decoder.cache.lengths[sequence]
        for _ in range(count):
            ids.append(int(decoder.candidates(decoder.step(sequence, ids[-1:]), 1).ids[0, 0]))
        decoder.cache.truncate(sequence, length)
        return ids[1:]


class SpeculativeRows:
    """The `search.Rows` of one prompt, which has `room` for so many more tokens."""

    def __init__(self, rows: NativeRows, drafter: Drafter, room: int) -> None:
        self._decoder, self._sequence, self._hidden = rows.decoder, rows.sequences, rows.hidden
        self._drafter, self._room, self._credit = drafter, room, _PATIENCE * _WASTE
        self._row = 0  # of `_hidden`: the one that follows the text so far
        self._drafted: list[int] = []  # the tokens that lead to the later rows
        self._found: Candidates | None = None  # of every row

    def candidates(self, count: int) -> Candidates:
        if self._found is None or self._found.ids.shape[1] != count:
            self._found = self._decoder.candidates(self._hidden, count)
        return Candidates(self._found.ids[self._row, None], self._found.log_probs[self._row, None])

    def logits(self) -> NDArray[np.float32]:
        return np.asarray(self._decoder.model.logits(self._hidden).numpy()[self._row, None])

    def advance(self, parents: Integers, tokens: Integers) -> None:
        token, cache, sequence = int(tokens[0]), self._decoder.cache, self._sequence
        self._room -= 1
        if self._drafted[:1] == [token]:
            self._row, self._drafted, self._credit = self._row + 1, self._drafted[1:], self._credit + 1
            return
        if self._drafted:
            cache.truncate(sequence, cache.lengths[sequence] - len(self._drafted))
            self._credit -= _WASTE
        # A model that can be replayed mixes its tokens only in attention, so several can be verified at once.
        count = min(_DRAFTED, self._room) if self._credit > 0 and self._decoder.steps.replays else 0
        self._drafted = self._drafter.draft(sequence, token, count)
        self._hidden = self._decoder.verify(sequence, np.array([token, *self._drafted]))
        self._row, self._found = 0, None
