"""Speculative decoding of one greedy text: a few tokens are drafted cheaply, and then verified together.

A GEMM costs one read of its weights, whether it has one row or a few. Search sees only the verified scores,
so a draft changes how soon they come and nothing else.
"""

import operator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.rows import NativeRows
from numbaformer.inference.search import Candidates, Tokens

LEAST_WEIGHTS = 16_000_000  # fewer may stay in the processor's cache, where reading them is cheap
_DRAFTED = 4  # tokens for each verification
_MATCHED = 3  # tokens that a lookup must find again
_WASTE = 2  # a rejected token loses about what this many accepted ones gain
_PATIENCE = 3  # rejections that are forgiven at the start


class Drafter(Protocol):
    def draft(self, text: list[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow. Each call's text goes on from the last call's."""


class Int8Drafter:
    """The same model in int8, which reads a byte a weight, on the same KV cache.

    Its drafts take time, so it gives up on a text for which too many are wrong.
    """

    def __init__(self, rows: NativeRows) -> None:
        self._decoder = Decoder(rows.decoder.model, "int8", rows.decoder.cache)
        self._sequence, self._credit = rows.sequences, _PATIENCE * _WASTE
        self._last: tuple[int, list[int]] = 0, []  # where its latest draft began, and that draft

    def draft(self, text: list[int], count: int) -> list[int]:
        start, last = self._last
        accepted = sum(map(operator.eq, last, text[start:]))
        self._credit += accepted - _WASTE * (accepted < len(last))
        decoder, sequence, ids = self._decoder, self._sequence, text[-1:]
        for _ in range(count if self._credit > 0 else 0):
            ids.append(int(decoder.candidates(decoder.step(sequence, ids[-1:]), 1).ids[0, 0]))
        decoder.cache.truncate(sequence, np.array([len(text) - 1]))
        self._last = len(text), ids[1:]
        return self._last[1]


class LookupDrafter:
    """Prompt lookup: where a text's last few tokens have come before, it drafts what followed them then."""

    def __init__(self, precision: str) -> None:
        self._most = _DRAFTED // 2 if precision == "int4" else _DRAFTED  # there, a row costs twice as much
        self._after: dict[tuple[int, ...], int] = {}  # the position that follows each n-gram's latest use
        self._indexed = _MATCHED

    def draft(self, text: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(text)):
            self._after[tuple(text[end - _MATCHED : end])], self._indexed = end, end + 1
        start, count = self._after.get(tuple(text[-_MATCHED:]), len(text)), min(count, self._most)
        return (text[start : start + count] * count)[:count]  # a short loop goes round again


class SpeculativeRows:
    """The `search.Rows` of one prompt, which has `room` for so many more tokens."""

    def __init__(self, rows: NativeRows, prompt: Tokens, drafter: Drafter, room: int) -> None:
        self._decoder, self._sequence, self._hidden = rows.decoder, rows.sequences, rows.hidden
        self._text, self._drafter, self._room = list(map(int, prompt)), drafter, room
        # Passes with a draft and passes without one alternate, so each kind keeps a graph of its own.
        self._plain = plain = rows.decoder
        self._verifier = Decoder(plain.model, plain.run.backend.precision, plain.cache)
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
        token, text, sequence = int(tokens[0]), self._text, self._sequence
        text.append(token)
        self._room -= 1
        if self._drafted[:1] == [token]:
            self._row, self._drafted = self._row + 1, self._drafted[1:]
            return
        if self._drafted:
            self._plain.cache.truncate(sequence, np.array([len(text) - 1]))
        # A model that can be replayed mixes its tokens only in attention, so several can be verified at once.
        count = min(_DRAFTED, self._room) if self._plain.steps.replays else 0
        self._drafted = self._drafter.draft(text, count)
        self._decoder = self._verifier if self._drafted else self._plain
        self._hidden = self._decoder.verify(sequence, np.array([token, *self._drafted]))
        self._row, self._found = 0, None
