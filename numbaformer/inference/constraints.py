"""Tokens that a checkpoint bans or forces, and n-grams that may not come twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError

if TYPE_CHECKING:
    from numbaformer.inference.search import Candidates, Integers, Rows


class Constraints(NamedTuple):
    banned: Sequence[Sequence[int]] = ()  # the last token of each may not follow the others
    banned_first: Sequence[int] = ()
    forced_first: int | None = None  # after a prefix of one token
    forced_last: int | None = None  # at the limit
    renormalise: bool = False  # whether beam search gives a banned token's probability to the others

    @property
    def always_banned(self) -> list[int]:
        return [ids[0] for ids in self.banned if len(ids) == 1]

    def check(self, vocab_size: int) -> None:
        forced = [each for each in (self.forced_first, self.forced_last) if each is not None]
        for token in (*(each for ids in self.banned for each in ids), *self.banned_first, *forced):
            if not isinstance(token, int) or not 0 <= token < vocab_size:
                raise InputError(f"the banned or forced token {token!r:.40} is not an id below {vocab_size}")


NONE = Constraints()


@dataclass
class ConstrainedRows:
    """As in transformers, a forced token has a probability of 1."""

    rows: "Rows"
    rules: Constraints
    ngram: int  # the size that may not recur, or 0
    texts: list[list[int]]
    limits: "Integers"  # of each row
    vocab_size: int
    written: int = 0

    def candidates(self, count: int) -> "Candidates":
        banned = list(map(self._banned, self.texts))
        found = self.rows.candidates(min(self.vocab_size, count + max(map(len, banned))))
        ids, log_probs = found.ids.copy(), found.log_probs.copy()
        is_banned = np.array([[i in own for i in row] for row, own in zip(ids.tolist(), banned, strict=True)])
        if self.rules.renormalise:
            log_probs -= np.log1p(-(np.exp(log_probs) * is_banned).sum(1, keepdims=True).clip(max=1 - 1e-7))
        log_probs[is_banned] = -np.inf
        order = np.argsort(is_banned, axis=1, kind="stable")[:, :count]
        ids, log_probs = np.take_along_axis(ids, order, 1), np.take_along_axis(log_probs, order, 1)
        for row, token in self._forced():
            ids[row], log_probs[row, 0], log_probs[row, 1:] = token, 0, -np.inf
        return found._replace(ids=ids, log_probs=log_probs)

    def logits(self) -> NDArray[np.float32]:
        logits = self.rows.logits()
        for row, text in enumerate(self.texts):
            logits[row, list(self._banned(text))] = -np.inf
        for row, token in self._forced():
            logits[row], logits[row, token] = -np.inf, 0
        return logits

    def advance(self, parents: "Integers", tokens: "Integers") -> None:
        self.texts = [[*self.texts[row], token] for row, token in zip(parents, tokens.tolist(), strict=True)]
        self.limits, self.written = self.limits[parents], self.written + 1
        self.rows.advance(parents, tokens)

    def _banned(self, text: list[int]) -> set[int]:
        found = {ids[-1] for ids in self.rules.banned if text[len(text) + 1 - len(ids) :] == list(ids[:-1])}
        if size := self.ngram:
            tail = text[len(text) + 1 - size :]
            found |= {
                text[i + size - 1] for i in range(len(text) + 1 - size) if text[i : i + size - 1] == tail
            }
        return found if self.written else found.union(self.rules.banned_first)

    def _forced(self) -> list[tuple[Any, int]]:
        first, last = self.rules.forced_first, self.rules.forced_last
        forced = [] if first is None else [(i, first) for i, text in enumerate(self.texts) if len(text) == 1]
        return forced + (
            [] if last is None else [(i, last) for i in np.flatnonzero(self.limits == self.written + 1)]
        )
