"""Speculative decoding of one greedy text: a few tokens are drafted cheaply, and then verified together.

A GEMM costs one read of its weights, whether it has one row or a few. The scheduler sees only the verified
scores, so a draft changes how soon they come and nothing else.
"""

import operator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.decoder import Decoder
from numbaformer.inference.request import Request
from numbaformer.inference.rows import NativeScores
from numbaformer.inference.scores import Candidates, Scores
from numbaformer.kernels import get_backend

LEAST_WEIGHTS = 16_000_000  # fewer may stay in the processor's cache, where reading them is cheap
_DRAFTED = 4  # tokens for each verification
_MATCHED = 3  # tokens that a lookup must find again
_WASTE = 2  # a rejected token loses about what this many accepted ones gain
_PATIENCE = 3  # rejections that are forgiven at the start


class Int8Drafter:
    """The same model in int8, which reads a byte a weight, on the same KV cache.

    Its drafts take time, so it gives up on a text for which too many are wrong.
    """

    def __init__(self, decoder: Decoder, sequence: int) -> None:
        self._decoder = Decoder(decoder.model, "int8", decoder.cache)
        self._sequence, self._credit = np.array([sequence]), _PATIENCE * _WASTE
        self._last: tuple[int, list[int]] = 0, []  # where its latest draft began, and that draft

    def draft(self, text: list[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow. Each call's text goes on from the last call's."""
        start, last = self._last
        accepted = sum(map(operator.eq, last, text[start:]))
        self._credit += accepted
        if accepted < len(last):
            self._credit -= _WASTE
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
            self._after[tuple(text[end - _MATCHED : end])] = end
            self._indexed = end + 1
        start = self._after.get(tuple(text[-_MATCHED:]), len(text))
        count = min(count, self._most)
        return (text[start : start + count] * count)[:count]  # a short loop goes round again


def is_worth_drafting(decoder: Decoder) -> bool:
    if not get_backend(decoder.model.device).has_quick_int8:
        return False
    return bool(sum(each.size for each in decoder.model.parameters().values()) >= LEAST_WEIGHTS)


class _Verified(NamedTuple):
    """The scores after one token of a verification."""

    scores: NativeScores
    row: int

    def candidates(self, count: int) -> Candidates:
        return self.scores.candidates(count).of(slice(self.row, self.row + 1))

    def logits(self) -> NDArray[np.float32]:
        return self.scores.logits()[self.row : self.row + 1]


class Speculation:
    """Decodes one request. While its tokens follow the draft, their scores are at hand already."""

    def __init__(self, decoder: Decoder, request: Request) -> None:
        self.request, self._plain = request, decoder
        self._sequence = np.array([request.sequence])
        precision = decoder.run.backend.precision
        # Passes with a draft and passes without one alternate, so each kind keeps a graph of its own.
        self._verifier = Decoder(decoder.model, precision, decoder.cache)
        self._drafter = (
            Int8Drafter(decoder, request.sequence) if precision == "float32" else LookupDrafter(precision)
        )
        self._ahead: list[tuple[int, _Verified]] = []  # each drafted token, and the scores after it

    def decode(self) -> Scores:
        request, plain = self.request, self._plain
        while self._ahead and self._ahead[0][0] == request.tokens[-request.unread]:
            _, verified = self._ahead.pop(0)
            request.unread -= 1
            if not request.unread:
                return verified
        self.discard_draft()
        unread = request.take_unread()
        if len(unread) > 1:
            return NativeScores(plain, plain.catch_up(self._sequence, [unread]))

        text = request.context
        room = min(request.limit - len(request.tokens) - 1, plain.model.config.max_length - len(text))
        # A model that can be replayed mixes its tokens only in attention, so several can be verified at once.
        draft = self._drafter.draft(text, min(_DRAFTED, room) if plain.steps.replays else 0)
        decoder = self._verifier if draft else plain
        scores = NativeScores(decoder, decoder.verify(self._sequence, np.array([text[-1], *draft])))
        self._ahead = [(token, _Verified(scores, row)) for row, token in enumerate(draft, 1)]
        return _Verified(scores, 0)

    def discard_draft(self) -> None:
        """Leave in the KV cache all the request's tokens but the unread ones, as plain decoding would."""
        if self._ahead:
            read = len(self.request.context) - self.request.unread
            self._plain.cache.truncate(self._sequence, np.array([read]))
            self._ahead = []
