"""Beam search over a batch of requests that share their rules. Each of a request's beams is a row.

By default, a hypothesis that finishes narrows its request's beam by one. A row is given up early only when
no continuation of it could win, so a beam that is wide enough gives the result of exhaustive search.

With `early_stopping` the beam stays full, as in transformers, for which checkpoints' length penalties were
tuned: a hypothesis that finishes is set aside, and the next best takes its place.
"""

from heapq import nlargest

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.decoding import LooksAheadError
from numbaformer.core.layout import Integers
from numbaformer.inference.logits import Logits
from numbaformer.inference.processors import Progress
from numbaformer.inference.protocol import Engine, Rows, Source
from numbaformer.inference.request import Request, add_tokens
from numbaformer.inference.runner import start_batch


class BeamSearch:
    """Its step has the stages of `Scheduler.step`, over arrays: Python would be too slow for every beam."""

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self._requests, self._rules = engine, requests, requests[0].rules
        self._sampling, count = self._rules.sampling, len(requests)
        self._rules.constraints.check(engine.vocab_size)
        self._stays_full = self._sampling.early_stopping is not None
        # A full beam looks at enough continuations for all its rows to go on, however many of them end.
        spare = max(2, 1 + len(self._rules.ends)) if self._stays_full else 1

        # For each request:
        self._limits = np.array([request.limit for request in requests])
        self._widths = np.full(count, spare * self._sampling.beams)  # the continuations that it looks at
        self._finished: list[list[float]] = [[] for _ in requests]  # the best few scores, in order
        self._to_beat = np.full(count, -np.inf)  # by a row, if it is to matter

        # For each row. The rows go by request, and then best first.
        self._owners = np.arange(count)
        self._parents = np.arange(count)  # among the rows of the pass before
        self._totals = np.zeros(count)  # of its log-probabilities
        self._tokens = np.zeros((count, 0), np.int64)
        self._guides = [guide for _ in requests if (guide := self._rules.guide())]  # or none
        self._rows: Rows | None = None

    @property
    def is_busy(self) -> bool:
        return len(self._owners) > 0

    def step(self) -> None:
        logits = Logits(self._run_model(), slice(None), self._engine.vocab_size, for_beams=True)
        for process in self._rules.processors:
            counts = np.full(len(self._owners), self._tokens.shape[1])
            limits = self._limits[self._owners]
            process(logits, Progress(counts, limits, self._texts, self._sources, self._guides))
        self._choose(logits)
        self._finish()

    def _run_model(self) -> Rows:
        if self._rows is not None and not self._slide():
            try:
                self._rows.advance(self._parents, self._tokens[:, -1].copy())
                return self._rows
            except LooksAheadError:  # a custom op that sees later tokens needs a whole pass for each new one
                pass
        owners = [self._requests[owner] for owner in self._owners]
        contexts = [text[owner.forgotten :] for owner, text in zip(owners, self._texts(), strict=True)]
        beams = self._sampling.beams if self._rows is None else 1
        self._rows = start_batch(self._engine, owners, contexts, beams)
        return self._rows

    def _slide(self) -> bool:
        """Whether any request has outgrown a language model's context."""
        if self._requests[0].source is not None:
            return False
        count, max_length = self._tokens.shape[1], self._engine.max_length
        slid = [self._requests[owner].slide(count, max_length) for owner in set(self._owners.tolist())]
        return any(slid)

    def _texts(self) -> list[list[int]]:
        rows = zip(self._owners.tolist(), self._tokens.tolist(), strict=True)
        return [self._requests[owner].prompt + tokens for owner, tokens in rows]

    def _sources(self) -> list[Source | None]:
        return [self._requests[owner].source for owner in self._owners.tolist()]

    def _choose(self, logits: Logits) -> None:
        """Replace each request's rows with the best few of all their continuations."""
        beams = self._sampling.beams
        most = max(beams, int(self._widths.max()))
        ids, log_probs = logits.candidates(most, self._rules.constraints.renormalise)

        # The totals of all the continuations: [live requests, beams · most].
        ranks = _ranks(self._owners)
        (starts,) = (ranks == 0).nonzero()
        live = self._owners[starts]
        places = live.searchsorted(self._owners)
        table = np.full((len(live), beams, most), -np.inf)
        table[places, ranks, : ids.shape[1]] = self._totals[:, None] + log_probs
        totals = table.reshape(len(live), -1)

        order = (-totals).argsort(kind="stable")[:, :most]
        best = totals[np.arange(len(live))[:, None], order]
        is_kept = (np.arange(most) < self._widths[live, None]) & (best > -np.inf)
        self._parents = (starts[:, None] + order // most)[is_kept]
        chosen = ids[self._parents, order[is_kept] % most]
        self._owners, self._totals = self._owners[self._parents], best[is_kept]
        self._tokens = np.concatenate([self._tokens[self._parents], chosen[:, None]], axis=1)
        if self._guides:
            self._guides = [self._guides[parent].fork() for parent in self._parents]
            for guide, token in zip(self._guides, chosen.tolist(), strict=True):
                guide.advance(token)

    def _finish(self) -> None:
        """Set aside the rows that have ended, and keep those of the others that could still matter."""
        owners, length = self._owners, self._tokens.shape[1]
        has_ended = length >= self._limits[owners]
        for end in self._rules.ends:
            has_ended |= self._tokens[:, -1] == end
        if self._requests[0].stop:
            for row, tokens in enumerate(self._tokens.tolist()):
                stop = self._requests[owners[row]].stop
                has_ended[row] |= stop is not None and stop(tokens)
        for row, guide in enumerate(self._guides):
            has_ended[row] |= guide.is_complete
        if has_ended.any():
            for row in np.flatnonzero(has_ended & (_ranks(owners) < self._sampling.beams)).tolist():
                self._set_aside(row)

        (alive,) = (~has_ended).nonzero()
        alive = alive[self._goes_on(owners[alive], self._totals[alive])]
        self._owners, self._parents = owners[alive], self._parents[alive]
        self._totals, self._tokens = self._totals[alive], self._tokens[alive]
        if self._guides:
            self._guides = [self._guides[row] for row in alive]

    def _set_aside(self, row: int) -> None:
        owner, total = self._owners[row], float(self._totals[row])
        request, finished = self._requests[owner], self._finished[owner]
        score = self._sampling.beam_score(total, self._tokens.shape[1])
        if not finished or score > finished[0]:
            *request.tokens, last = self._tokens[row].tolist()
            request.log_prob = 0.0
            request.guide = self._guides[row] if self._guides else None
            add_tokens([request], [last], [total])
        kept = self._sampling.beams if self._stays_full else 1
        finished[:] = nlargest(kept, [*finished, score])
        if len(finished) == kept:
            self._to_beat[owner] = finished[-1]
        if not self._stays_full:
            self._widths[owner] -= 1

    def _goes_on(self, owners: Integers, totals: NDArray[np.float64]) -> NDArray[np.bool_]:
        sampling, length, to_beat = self._sampling, self._tokens.shape[1], self._to_beat[owners]
        favours_length = sampling.length_penalty > 0
        if not self._stays_full:
            # A log-probability can only fall, so a row's best score is at the length that is favoured.
            best_length = self._limits[owners] if favours_length else length + 1
            return np.asarray(sampling.beam_score(totals, best_length) > to_beat)

        ranks = _ranks(owners)
        if sampling.early_stopping == "enough":
            is_open = to_beat == -np.inf
        else:  # a request's rows all go on for as long as the first of them is promising
            looks_ahead = sampling.early_stopping == "never" and favours_length
            leaders = totals[np.arange(len(owners)) - ranks]
            is_open = sampling.beam_score(leaders, self._limits[owners] if looks_ahead else length) > to_beat
        return np.asarray(is_open & (ranks < sampling.beams))


def _ranks(owners: Integers) -> Integers:
    """Each row's place among those of its request."""
    return np.arange(len(owners)) - owners.searchsorted(owners)
