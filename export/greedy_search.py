"""Greedy search, as nodes of `generate.onnx`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbaformer.export.constraints import Progress, has_ended, processed
from numbaformer.export.graph import Carried, Graph, Loop, State
from numbaformer.inference.search import Generation


class Step(NamedTuple):
    """What a search makes of one pass's logits."""

    tokens: str  # [rows, 1]
    parents: str | None  # [rows]: the row that each token follows, if not its own
    is_busy: str  # a scalar: whether any text goes on


@dataclass
class GreedySearch:
    """A row for each text."""

    graph: Graph
    rules: Generation
    limits: str  # [batch, 1]

    def for_each_row(self, value: str) -> str:
        return value

    def start(self) -> State:
        return {"is_done": Carried(self.graph.node("Less", self.limits, 0), np.bool_, 2)}

    def step(self, loop: Loop, logits: str, size: int) -> Step:
        graph, node, now = self.graph, self.graph.node, loop.now
        is_last = node("GreaterOrEqual", node("Add", now["count"], 1), self.limits)
        scores = processed(graph, logits, size, self.rules, Progress(now["text"], now["count"], is_last))
        tokens = node("ArgMax", scores, axis=1)
        if self.rules.ends:
            tokens = node("Where", now["is_done"], self.rules.ends[0], tokens)
        is_done = loop.next["is_done"] = node(
            "Or", now["is_done"], has_ended(graph, tokens, is_last, self.rules)
        )
        return Step(
            tokens, None, node("Equal", node("ReduceMin", graph.cast(is_done, np.int64), keepdims=0), 0)
        )

    def result(self, state: dict[str, str], written: str) -> str:
        return written
