"""Some rows' logits, as the logits processors change them and as the choice of a token then reads them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.core.logits import log_softmax
from numbaformer.errors import InputError
from numbaformer.inference.guide import Guide
from numbaformer.inference.scores import (
    MOST_ON_DEVICE,
    Candidates,
    Scores,
    best_candidates,
    check_numbers,
    top_k,
)

_NO_TOKEN = -1  # fills out a row of ids


class Logits:
    """A processor may change `values()` in any way, but that brings every logit to the host.

    So the other methods only take notes, which a few of each row's candidates can usually satisfy.
    """

    def __init__(self, scores: Scores, rows: slice, vocab_size: int, for_beams: bool = False) -> None:
        self._scores, self._rows, self._vocab_size, self._for_beams = scores, rows, vocab_size, for_beams
        self._values: NDArray[np.float32] | None = None
        self._banned: Integers | None = None  # [rows, any count]
        self._suppressed: NDArray[np.bool_] | None = None  # [vocab_size]
        self._forced: dict[int, int] = {}  # a token, by its row
        self._guides: Sequence[Guide] = ()  # one for each row, or none
        self.withheld: Integers | None = None  # [rows, any count]

    def values(self) -> NDArray[np.float32]:
        """`[rows, vocab_size]`. As in transformers, beam search's processors get log-probabilities."""
        if self._values is None:
            values = self._scores.logits()[self._rows]
            self._values = log_softmax(values) if self._for_beams else values
        return self._values

    def ban(self, tokens: Sequence[Sequence[int]]) -> None:
        """For each row, tokens that it may not take."""
        most = max(map(len, tokens))
        table = np.array([[*own, *[_NO_TOKEN] * (most - len(own))] for own in tokens], np.int64)
        self._banned = table if self._banned is None else np.hstack([self._banned, table])

    def suppress(self, tokens: NDArray[np.bool_]) -> None:
        """Ban for every row the tokens that a mask marks. It suits many tokens that are seldom likely."""
        self._suppressed = tokens

    def restrict(self, guides: Sequence[Guide]) -> None:
        """Each row may take only the tokens that its guide allows."""
        self._guides = guides

    def withhold(self, rows: NDArray[np.bool_], tokens: Sequence[int]) -> None:
        """Tokens that these rows take only if no other is left. Their probability goes to no other."""
        known = np.array([token for token in tokens if token < self._vocab_size], np.int64)
        self.withheld = np.where(rows[:, None], known, _NO_TOKEN)

    def force(self, rows: NDArray[np.bool_], token: int) -> None:
        """As in transformers, a forced token has a probability of 1."""
        self._forced |= dict.fromkeys(np.flatnonzero(rows).tolist(), token)

    def whole(self) -> NDArray[np.float32]:
        """The values, after the bans and the forced tokens. The caller must still heed `withheld`."""
        values = self.values()
        if self._suppressed is not None:
            values[:, self._suppressed] = -np.inf
        if self._banned is not None:
            rows, columns = np.nonzero(self._banned != _NO_TOKEN)
            values[rows, self._banned[rows, columns]] = -np.inf
        for row, guide in enumerate(self._guides):
            np.copyto(values[row], -np.inf, where=~guide.mask(self._vocab_size))
            if row not in self._forced and values[row].max() == -np.inf:
                raise InputError("the checkpoint bans every token that the grammar allows")
        for row, token in self._forced.items():
            values[row] = -np.inf
            values[row, token] = 0
        return values

    def candidates(self, count: int, renormalise: bool = False) -> Candidates:
        """Each row's best `count` tokens. Where fewer are allowed, the rest have a log-probability of -inf.

        With `renormalise`, the others share the probability of the banned tokens among the likeliest.
        """
        if self._banned is None and self.withheld is None and not self._forced:
            return self._likeliest_allowed(count)
        spare = sum(table.shape[1] for table in (self._banned, self.withheld) if table is not None)
        ids, log_probs = self._likeliest_allowed(count + spare)
        is_banned, is_withheld = _is_among(ids, self._banned), _is_among(ids, self.withheld)
        if renormalise:
            lost = (np.exp(log_probs) * is_banned).sum(1, keepdims=True)
            log_probs = log_probs - np.log1p(-lost.clip(max=1 - 1e-7))
        log_probs = np.where(is_banned | is_withheld, -np.inf, log_probs)

        # The allowed tokens come first, then the withheld ones, and then the banned ones.
        order = np.argsort(2 * is_banned + is_withheld, axis=1, kind="stable")[:, :count]
        ids, log_probs = np.take_along_axis(ids, order, 1), np.take_along_axis(log_probs, order, 1)
        for row, token in self._forced.items():
            ids[row], log_probs[row] = token, -np.inf
            log_probs[row, 0] = 0
        return Candidates(ids, log_probs)

    def _likeliest_allowed(self, count: int) -> Candidates:
        """A model mostly wants what its grammar allows. Only otherwise do a row's logits and mask matter."""
        found = self._likeliest(count)
        if not self._guides:
            return found
        ids, log_probs = found.ids.copy(), found.log_probs.copy()
        for row, guide in enumerate(self._guides):
            if all(map(guide.allows, ids[row].tolist())):
                continue
            values, allowed = self.values()[row], np.flatnonzero(guide.mask(self._vocab_size))
            log_total = values[ids[row, 0]] - log_probs[row, 0]
            best = allowed[top_k(values[None, allowed], min(ids.shape[1], len(allowed)))[0]]
            ids[row], log_probs[row] = best[0], -np.inf
            ids[row, : len(best)], log_probs[row, : len(best)] = best, values[best] - log_total
        return Candidates(ids, log_probs)

    def _likeliest(self, count: int) -> Candidates:
        count = min(count, self._vocab_size)
        if self._values is None and count <= MOST_ON_DEVICE:
            found = self._scores.candidates(count).of(self._rows)
        elif self._values is None:
            found = best_candidates(self._scores.logits()[self._rows], count)
        elif self._for_beams:  # the values are log-probabilities already
            ids = top_k(self._values, count)
            found = Candidates(ids, np.take_along_axis(self._values, ids, 1))
        else:
            found = best_candidates(self._values, count)
        check_numbers(found.log_probs)
        if self._suppressed is None or not self._suppressed[found.ids].any():
            return found
        log_probs = log_softmax(self.values())
        log_probs[:, self._suppressed] = -np.inf
        ids = top_k(log_probs, count)
        return Candidates(ids, np.take_along_axis(log_probs, ids, 1))


def without(row: NDArray[np.float32], withheld: Integers) -> NDArray[np.float32]:
    """A row of logits without its withheld tokens, unless no other is left."""
    others = row.copy()
    others[withheld[withheld != _NO_TOKEN]] = -np.inf
    return others if others.max() > -np.inf else row


def _is_among(ids: NDArray[np.integer], table: Integers | None) -> NDArray[np.bool_]:
    """Whether each id is in its row of the table."""
    if table is None:
        return np.zeros(ids.shape, bool)
    return np.asarray((ids[:, :, None] == table[:, None, :]).any(2))
