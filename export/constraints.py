"""A checkpoint's rules for the next token, as nodes of the search graph. They mirror `inference.processors`.

A row's text is its real tokens at the right, after any number of `_NOTHING`.
"""

import numpy as np
from numpy.typing import NDArray

from numbaformer.export.graph import Graph, Operand
from numbaformer.inference.search import Generation

_NOTHING = -1  # as an index, it reaches an unused column after the vocabulary
_END = [2**62]


def opening_text(graph: Graph, ids: str, mask: str, rules: Generation) -> str:
    """With enough before the ids that every rule can look as far back as it needs."""
    node, length = graph.node, graph.node("Shape", ids, start=1)
    _, order = graph.multiple(2, "TopK", graph.cast(mask, np.float32), length, largest=0)  # a stable sort
    text = node("GatherElements", node("Where", node("Equal", mask, 0), _NOTHING, ids), order, axis=1)
    reach = max([rules.sampling.no_repeat_ngram_size, *map(len, rules.constraints.banned)])
    return node("Pad", text, [0, reach, 0, 0], _NOTHING)


def choose(
    graph: Graph, logits: str, size: int, rules: Generation, text: str, turn: str, is_last: str
) -> str:
    """`[batch, 1]`: the likeliest token that is not banned, unless one is forced."""
    node, constraints, sampling = graph.node, rules.constraints, rules.sampling
    if (penalty := float(sampling.repetition_penalty)) != 1:
        lowered = node("Mul", logits, node("Where", node("Less", logits, 0.0), penalty, 1 / penalty))
        logits = node("Where", _flags(graph, text, size), lowered, logits)

    bans: list[Operand] = []
    if constraints.always_banned:
        bans.append(np.isin(np.arange(size), constraints.always_banned))
    for ids, turns in ((constraints.banned_first, 1), (rules.ends, sampling.min_new_tokens)):
        if ids and turns:
            bans.append(node("And", node("Less", turn, turns), np.isin(np.arange(size), ids)))
    if phrases := [list(ids) for ids in constraints.banned if len(ids) > 1]:
        bans.append(_flags(graph, _completing(graph, text, phrases), size))
    if sampling.no_repeat_ngram_size:
        bans.append(_flags(graph, _repeating(graph, text, sampling.no_repeat_ngram_size), size))
    for is_banned in bans:
        logits = node("Where", is_banned, -1e30, logits)

    tokens = node("ArgMax", logits, axis=2, keepdims=0)
    if constraints.forced_first is not None:
        count = node("ReduceSum", graph.cast(node("Greater", text, _NOTHING), np.int64), [1])
        tokens = node("Where", node("Equal", count, 1), constraints.forced_first, tokens)
    if constraints.forced_last is not None:
        tokens = node("Where", is_last, constraints.forced_last, tokens)
    return tokens


def _flags(graph: Graph, ids: str, size: int) -> str:
    """`[batch, 1, size]`: whether each token is among a row's ids."""
    node = graph.node
    zeros = node("ConstantOfShape", node("Concat", node("Shape", ids, end=1), [size + 1], axis=0))
    marked = node("ScatterElements", zeros, ids, node("Expand", 1.0, node("Shape", ids)), axis=1)
    return node("Unsqueeze", node("Greater", node("Slice", marked, [0], [size], [1]), 0.0), [1])


def _completing(graph: Graph, text: str, phrases: list[list[int]]) -> str:
    """The last token of each phrase with whose other tokens the text ends."""
    longest = max(map(len, phrases))
    table = np.array([[_NOTHING] * (longest - len(ids)) + ids for ids in phrases])
    return _followers(graph, text, table[:, :-1], table[:, -1], table[:, :-1] != _NOTHING)


def _repeating(graph: Graph, text: str, size: int) -> str:
    """The tokens that would end an n-gram which the text has already."""
    if size == 1:
        return text
    node, lasts = graph.node, graph.node("Slice", text, [size - 1], _END, [1])
    starts = node("Range", 0, node("Squeeze", node("Shape", lasts, start=1), [0]), 1)
    openings = node("Gather", text, node("Add", node("Unsqueeze", starts, [1]), np.arange(size - 1)), axis=1)
    return _followers(graph, text, openings, lasts, np.ones(size - 1, bool))


def _followers(
    graph: Graph, text: str, openings: Operand, lasts: Operand, compared: NDArray[np.bool_]
) -> str:
    """Of `lasts`, those whose opening is how the text ends, at the places that are `compared`."""
    node = graph.node
    tail = node("Unsqueeze", node("Slice", text, [-compared.shape[-1]], _END, [1]), [1])
    differs = graph.cast(node("And", node("Not", node("Equal", tail, openings)), compared), np.int64)
    return node("Where", node("Equal", node("ReduceSum", differs, [2], keepdims=0), 0), lasts, _NOTHING)
