"""Beam search, as nodes of `generate.onnx`. It mirrors `inference/beams.py`, which explains both its modes.

Every text keeps all its rows. One that has been given up has a total of -inf.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbaformer.export.constraints import Progress, has_ended, processed
from numbaformer.export.graph import Carried, Graph, Loop, State
from numbaformer.export.greedy_search import Step
from numbaformer.export.padding import END
from numbaformer.inference.search import Generation

_NEVER = -math.inf


class _Continuations(NamedTuple):
    """Each is `[batch, count]`, with the best first."""

    totals: str  # of the log-probabilities
    parents: str  # among all the rows
    tokens: str


@dataclass
class BeamSearch:
    graph: Graph
    rules: Generation
    limits: str  # [batch, 1]

    def __post_init__(self) -> None:
        self._sampling, self._beams = self.rules.sampling, self.rules.sampling.beams
        self._stays_full = self._sampling.early_stopping is not None
        self._most = self._beams * (max(2, 1 + len(self.rules.ends)) if self._stays_full else 1)
        self._kept = self._beams if self._stays_full else 1  # scores of finished hypotheses
        self._filler = self.rules.ends[0] if self.rules.ends else 0
        node = self.graph.node
        texts = node("Range", 0, node("Size", self.limits), 1)
        self._texts = node("Unsqueeze", texts, [1])
        self._owners = node("Reshape", node("Expand", self._texts, [1, self._beams]), [-1])

    def for_each_row(self, value: str) -> str:
        return self.graph.node("Gather", value, self._owners)

    def start(self) -> State:
        node, shape = self.graph.node, self.graph.node("Shape", self.limits)
        totals = [0.0] + [_NEVER] * (self._beams - 1)
        zeros = node("Expand", 0, shape)
        return {
            "totals": Carried(node("Expand", totals, shape), np.float32, 2),
            "widths": Carried(node("Expand", self._most, shape), np.int64, 2),  # continuations to look at
            "finished": Carried(node("Expand", [_NEVER] * self._kept, shape), np.float32, 2),
            "winners": Carried(zeros, np.int64, 2),  # the best finished hypothesis, after a dummy token
            "winner_lengths": Carried(zeros, np.int64, 2),
        }

    def step(self, loop: Loop, logits: str, size: int) -> Step:
        graph, node, now = self.graph, self.graph.node, loop.now
        length = node("Add", now["count"], 1)
        is_last = node("GreaterOrEqual", length, self.limits)
        progress = Progress(now["text"], now["count"], self.for_each_row(is_last))
        log_probs = node("LogSoftmax", logits, axis=1)
        log_probs = processed(
            graph, log_probs, size, self.rules, progress, self.rules.constraints.renormalise
        )

        found, ranks = self._continuations(now["totals"], log_probs, size), np.arange(self._most)
        is_kept = node("And", node("Less", ranks, now["widths"]), node("Greater", found.totals, _NEVER))
        ends = has_ended(graph, found.tokens, is_last, self.rules)
        self._set_aside(loop, found, node("And", node("And", is_kept, ends), ranks < self._beams), length)

        # The best of those that have not ended become the rows.
        alive = node("Where", node("And", is_kept, node("Not", ends)), found.totals, _NEVER)
        totals, order = graph.multiple(2, "TopK", alive, [self._beams])
        totals = node("Where", self._goes_on(totals, loop.next["finished"], length), totals, _NEVER)
        loop.next["totals"] = totals
        live = node("ReduceSum", graph.cast(node("Greater", totals, _NEVER), np.int64), keepdims=0)
        return Step(
            node("Reshape", node("GatherElements", found.tokens, order, axis=1), [-1, 1]),
            node("Reshape", node("GatherElements", found.parents, order, axis=1), [-1]),
            node("Greater", live, 0),
        )

    def result(self, state: dict[str, str], written: str) -> str:
        node = self.graph.node
        longest = node("ReduceMax", state["winner_lengths"], [0], keepdims=0)
        return node("Slice", state["winners"], [1], node("Add", longest, 1), [1])

    def _continuations(self, totals: str, log_probs: str, size: int) -> _Continuations:
        """The best few of each text's. A tiny vocabulary is filled out with tokens that cannot be chosen."""
        graph, node, most = self.graph, self.graph.node, self._most
        if size < most:
            log_probs = node("Pad", log_probs, [0, 0, 0, most - size], _NEVER)
        own, ids = graph.multiple(2, "TopK", log_probs, [most])
        sums = node("Add", node("Reshape", totals, [-1, 1]), own)
        best, order = graph.multiple(2, "TopK", node("Reshape", sums, [-1, self._beams * most]), [most])
        tokens = node("GatherElements", node("Reshape", ids, [-1, self._beams * most]), order, axis=1)
        parents = node("Add", node("Mul", self._texts, self._beams), node("Div", order, most))
        return _Continuations(best, parents, node("Min", tokens, size - 1))

    def _set_aside(self, loop: Loop, found: _Continuations, is_finished: str, length: str) -> None:
        graph, node, now = self.graph, self.graph.node, loop.now
        scores = node("Where", is_finished, self._score(found.totals, length), _NEVER)
        best, place = graph.multiple(2, "TopK", scores, [1])
        is_winner = node("Greater", best, node("Slice", now["finished"], [0], [1], [1]))

        parent = node("Squeeze", node("GatherElements", found.parents, place, axis=1), [1])
        start = node("Neg", node("Unsqueeze", length, [0]))  # the prompt's last token is the dummy
        before = node("Slice", node("Gather", now["text"], parent), start, [END], [1])
        hypothesis = node("Concat", before, node("GatherElements", found.tokens, place, axis=1), axis=1)
        earlier = node("Pad", now["winners"], [0, 0, 0, 1], self._filler)
        loop.next["winners"] = node("Where", is_winner, hypothesis, earlier)
        loop.next["winner_lengths"] = node("Where", is_winner, length, now["winner_lengths"])

        both = node("Concat", now["finished"], scores, axis=1)
        loop.next["finished"] = graph.multiple(2, "TopK", both, [self._kept])[0]
        loop.next["widths"] = now["widths"]
        if not self._stays_full:
            count = node("ReduceSum", graph.cast(is_finished, np.int64), [1])
            loop.next["widths"] = node("Sub", now["widths"], count)

    def _goes_on(self, totals: str, finished: str, length: str) -> str:
        node, sampling = self.graph.node, self._sampling
        to_beat, favours_length = node("Slice", finished, [-1], [END], [1]), sampling.length_penalty > 0
        if not self._stays_full:
            best_length = self.limits if favours_length else node("Add", length, 1)
            return node("Greater", self._score(totals, best_length), to_beat)
        if sampling.early_stopping == "enough":
            return node("Not", node("Greater", to_beat, _NEVER))
        looks_ahead = sampling.early_stopping == "never" and favours_length
        leaders = node("Slice", totals, [0], [1], [1])
        return node("Greater", self._score(leaders, self.limits if looks_ahead else length), to_beat)

    def _score(self, totals: str, lengths: str) -> str:
        """As `SamplingParameters.beam_score`."""
        graph, node = self.graph, self.graph.node
        losses = node("Max", node("Neg", totals), 1e-37)
        reward = node(
            "Mul", node("Log", graph.cast(lengths, np.float32)), self._sampling.bounded_length_penalty
        )
        return node("Sub", reward, node("Log", losses))
