"""Beam search as transformers does it, for which checkpoints' length penalties were tuned.

The beam stays full: a hypothesis that finishes is set aside, and the next best takes its place.
"""

from heapq import nlargest
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numbaformer.inference.search import Hypothesis, Search


def search_full_beams(search: "Search") -> list["Hypothesis"]:
    strategy, count = search.strategy, len(search.limits)
    beams, penalty, rule = strategy.beams, strategy.length_penalty, strategy.early_stopping
    considered = max(2, 1 + len(search.ends)) * beams  # so that enough go on, however many end
    finished: list[list[tuple[float, Hypothesis]]] = [[] for _ in range(count)]
    owners, totals, written = np.arange(count), np.zeros(count), np.zeros((count, 0), np.int64)
    for length in range(1, int(search.limits.max()) + 1):
        parents, tokens, totals = search.continuations(owners, totals, np.full(count, considered), length)
        owners, written = owners[parents], np.column_stack([written[parents], tokens])
        has_ended = search.is_end(tokens) | (length >= search.limits[owners])
        has_ended |= search.stopped(owners, (row.tolist() for row in written))

        ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
        for row in np.flatnonzero(has_ended & (ranks < beams)):
            owner = owners[row]
            score = strategy.beam_score(totals[row], length)
            found = score, search.hypothesis(owner, written[row].tolist(), totals[row])
            finished[owner] = nlargest(beams, [*finished[owner], found], itemgetter(0))

        alive = np.flatnonzero(~has_ended)
        leaders = np.searchsorted(owners[alive], owners[alive])  # each sequence's best that goes on
        worst = np.array([each[-1][0] if len(each) == beams else -np.inf for each in finished])[owners[alive]]
        favoured = search.limits[owners[alive]] if rule == "never" and penalty > 0 else length
        is_promising = strategy.beam_score(totals[alive][leaders], favoured) > worst
        goes_on = worst == -np.inf if rule == "enough" else is_promising
        if not len(alive := alive[goes_on & (np.arange(len(alive)) - leaders < beams)]):
            break
        search.rows.advance(parents[alive], tokens[alive])
        owners, totals, written = owners[alive], totals[alive], written[alive]
    return [each[0][1] for each in finished]
