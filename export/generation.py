"""`generate.onnx`: greedy search and its cache as one `Loop`, which writes what `predict` does."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from numbaformer.core.module import Module
from numbaformer.core.roles import Decodes, Translates
from numbaformer.core.tensor import Tensor
from numbaformer.export.constraints import choose, opening_text
from numbaformer.export.graph import Graph, Loop
from numbaformer.export.padding import Cache, Padded, Padding
from numbaformer.export.rules import pool
from numbaformer.export.tracing import Tracing, masked_ids
from numbaformer.inference.search import Generation

_END = [2**62]


class LoopCache(Cache):
    """The past is what the loop carries, cut to its first `kept` places. A memory is projected before it."""

    def __init__(self, loop: Loop, kept: str) -> None:
        super().__init__(loop.graph)
        self.loop, self.kept = loop, kept

    def extend(self, new: list[str], heads: int, head_size: int) -> list[str]:
        present = []
        for part in new:
            carried, past = self._past(heads, head_size)
            present.append(self.graph.node("Concat", past, part, axis=2))
            self.loop.passed[carried] = present[-1]
        return present

    def recall(self, project: Callable[[], list[str]], heads: int, head_size: int) -> list[str]:
        with self.loop.before():
            return project()

    def _past(self, heads: int, head_size: int) -> tuple[str, str]:
        """A value that the loop carries, empty at first, and the part of it that is kept."""
        node = self.graph.node
        with self.loop.before():
            shape = node("Concat", node("Shape", "input_ids", end=1), [heads, 0, head_size], axis=0)
            empty = node("ConstantOfShape", shape)
        carried = self.loop.carry(empty, np.float32, 4)
        return carried, node("Slice", carried, [0], self.kept, [2])

    def _past_states(self, kinds: Sequence[str], units: int) -> dict[str, str]:
        return dict(self._past(1, units) for _ in kinds)

    def _pass_on(self, name: str, state: str, units: int) -> None:
        self.loop.passed[name] = state


def trace_generation(model: Module, path: Path, opset: int, rules: Generation) -> None:
    """A row's sequence is its prompt or the start token, what it wrote, and end tokens up to the longest."""
    assert isinstance(model, Decodes)
    run = Tracing(model, opset)
    graph, node = run.graph, run.graph.node
    given, memory = masked_ids(run), list[Tensor]()
    counts, ids, mask = node("ReduceSum", "attention_mask", [1]), "input_ids", "attention_mask"
    zeros, asked = node("Mul", counts, 0), graph.option("max_new_tokens", 0)
    usual = node("Add", node("Mul", counts, rules.length_ratio), rules.spare_tokens)
    usual = node("Max", usual, rules.sampling.min_new_tokens)
    limits = node("Where", node("Greater", asked, 0), asked, usual)  # [batch, 1]
    if isinstance(model, Translates):
        memory, ids, mask = [model.encode(given)], node("Add", zeros, rules.start), node("Add", zeros, 1)
        limits = node("Min", limits, rules.max_length)
    unfinished, opening = graph.cast(zeros, np.bool_), opening_text(graph, ids, mask, rules)

    with graph.loop(node("ReduceMax", limits, keepdims=0)) as loop:
        sequences, text, window, seen = (loop.carry(each, np.int64, 2) for each in (ids, opening, ids, mask))
        ended = loop.carry(unfinished, np.bool_, 2)
        kept = loop.carry([0], np.int64, 1)  # how many of the window's places the cache holds
        new = node("Slice", window, kept, _END, [1])
        padding = Padding(graph, seen, node("Shape", new, start=1), LoopCache(loop, kept))
        hidden = model.decode(run.given_ids(new, padding), *memory)
        logits = model.logits(
            run.given_features(_last(run, hidden, padding), Padding(graph, seen).pooled, hidden.width)
        )
        is_last = node("GreaterOrEqual", node("Add", loop.turn, 1), limits)
        tokens = choose(graph, run.symbol(logits).value, logits.width, rules, text, loop.turn, is_last)
        if rules.ends:
            tokens = node("Where", ended, rules.ends[0], tokens)
        done = node("Or", ended, is_last)
        for end in rules.ends:
            done = node("Or", done, node("Equal", tokens, end))
        loop.passed |= {each: node("Concat", each, tokens, axis=1) for each in (sequences, text)}
        loop.passed[ended] = done
        grown = node("Concat", window, tokens, axis=1), node("Concat", seen, node("Add", zeros, 1), axis=1)
        loop.passed |= zip((window, seen, kept), _slide(graph, *grown, rules.max_length), strict=True)
        loop.go_on = node("Equal", node("ReduceMin", graph.cast(done, np.int64), keepdims=0), 0)
    graph.output(
        "sequences", loop.results[sequences], ("batch_size", "total_sequence_length"), dtype=np.int64
    )
    graph.save(path, run.limits._asdict())


def _last(run: Tracing, hidden: Tensor, padding: Padding) -> str:
    """The vector of each row's last real token."""
    return pool(run.graph, Padded(run.symbol(hidden).value, Padding(run.graph, padding.new_mask)), "last")


def _slide(graph: Graph, window: str, seen: str, limit: int) -> tuple[str, str, str]:
    """A row that has outgrown the context keeps its newer half, and then the whole batch is read afresh."""
    node = graph.node
    full = node("Greater", node("ReduceSum", seen, [1]), limit)
    stale = node("And", full, node("Greater", node("CumSum", seen, 1, reverse=1), max(1, limit // 2)))
    seen = node("Where", stale, 0, seen)
    afresh = node("ReduceMax", graph.cast(full, np.int64), [0], keepdims=0)  # [1]
    first = node(
        "Mul",
        node("ArgMax", graph.cast(node("ReduceMax", seen, [0]), np.float32), axis=1, keepdims=0),
        afresh,
    )
    kept = node("Mul", node("Sub", node("Shape", seen, start=1), 1), node("Sub", 1, afresh))
    return node("Slice", window, first, _END, [1]), node("Slice", seen, first, _END, [1]), kept
