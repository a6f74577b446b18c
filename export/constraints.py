"""A checkpoint's rules for the next token, as nodes of the search graph. They mirror `inference.processors`.

A row's text is its real tokens at the right, after any number of `_NOTHING`.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.export.graph import Graph, Operand
from numbaformer.export.padding import END
from numbaformer.inference.search import Generation

_NOTHING = -1  # as an index, it reaches an unused column after the vocabulary


class Progress(NamedTuple):
    """How far the rows have come."""

    text: str  # [rows, any length]
    written: str  # a scalar: their new tokens so far
    is_last: str  # [rows, 1]: whether the next token reaches the limit


def opening_text(graph: Graph, ids: str, mask: str, rules: Generation) -> str:
    """With enough before the ids that every rule can look as far back as it needs."""
    node, length = graph.node, graph.node("Shape", ids, start=1)
    _, order = graph.multiple(2, "TopK", graph.cast(mask, np.float32), length, largest=0)  # a stable sort
    text = node("GatherElements", node("Where", node("Equal", mask, 0), _NOTHING, ids), order, axis=1)
    reach = max([rules.sampling.no_repeat_ngram_size, *map(len, rules.constraints.banned)])
    return node("Pad", text, [0, reach, 0, 0], _NOTHING)


def processed(
    graph: Graph, scores: str, size: int, rules: Generation, progress: Progress, renormalise: bool = False
) -> str:
    """`[rows, size]` logits or log-probabilities, with -inf for each token that a row may not take."""
    node, constraints, sampling, text = graph.node, rules.constraints, rules.sampling, progress.text
    if (penalty := float(sampling.repetition_penalty)) != 1:
        lowered = node("Mul", scores, node("Where", node("Less", scores, 0.0), penalty, 1 / penalty))
        scores = node("Where", _flags(graph, text, size), lowered, scores)

    def during(count: int, ids: Sequence[int]) -> str:
        return node("And", node("Less", progress.written, count), np.isin(np.arange(size), ids))

    bans: list[Operand] = []
    if constraints.always_banned:
        bans.append(np.isin(np.arange(size), constraints.always_banned))
    if constraints.banned_first:
        bans.append(during(1, constraints.banned_first))
    if phrases := [list(ids) for ids in constraints.banned if len(ids) > 1]:
        bans.append(_flags(graph, _completing(graph, text, phrases), size))
    if sampling.no_repeat_ngram_size:
        bans.append(_flags(graph, _repeating(graph, text, sampling.no_repeat_ngram_size), size))
    if bans:
        is_banned = reduce(partial(node, "Or"), bans)
        if renormalise:
            lost = node("ReduceSum", node("Where", is_banned, node("Exp", scores), 0.0), [1])
            scores = node("Sub", scores, node("Log", node("Max", node("Sub", 1.0, lost), 1e-7)))
        scores = node("Where", is_banned, -np.inf, scores)
    if rules.ends and sampling.min_new_tokens:
        scores = node("Where", during(sampling.min_new_tokens, rules.ends), -np.inf, scores)

    def forced(where: str, token: int) -> str:
        only = node("Where", node("Equal", node("Range", 0, size, 1), token), 0.0, -np.inf)
        return node("Where", where, only, scores)

    if constraints.forced_first is not None:
        length = node("ReduceSum", graph.cast(node("Greater", text, _NOTHING), np.int64), [1])
        scores = forced(node("Equal", length, 1), constraints.forced_first)
    if constraints.forced_last is not None:
        scores = forced(progress.is_last, constraints.forced_last)
    return scores


def has_ended(graph: Graph, tokens: str, is_last: str, rules: Generation) -> str:
    """For each token, whether a text ends with it."""
    flags = [graph.node("Equal", tokens, end) for end in rules.ends]
    return reduce(partial(graph.node, "Or"), flags, is_last)


def _flags(graph: Graph, ids: str, size: int) -> str:
    """`[rows, size]`: whether each token is among a row's ids."""
    node = graph.node
    zeros = node("ConstantOfShape", node("Concat", node("Shape", ids, end=1), [size + 1], axis=0))
    marked = node("ScatterElements", zeros, ids, node("Expand", 1.0, node("Shape", ids)), axis=1)
    return node("Greater", node("Slice", marked, [0], [size], [1]), 0.0)


def _completing(graph: Graph, text: str, phrases: list[list[int]]) -> str:
    """The last token of each phrase with whose other tokens the text ends."""
    longest = max(map(len, phrases))
    table = np.array([[_NOTHING] * (longest - len(ids)) + ids for ids in phrases])
    return _followers(graph, text, table[:, :-1], table[:, -1], table[:, :-1] != _NOTHING)


def _repeating(graph: Graph, text: str, size: int) -> str:
    """The tokens that would end an n-gram which the text has already."""
    if size == 1:
        return text
    node, lasts = graph.node, graph.node("Slice", text, [size - 1], [END], [1])
    starts = node("Range", 0, node("Squeeze", node("Shape", lasts, start=1), [0]), 1)
    openings = node("Gather", text, node("Add", node("Unsqueeze", starts, [1]), np.arange(size - 1)), axis=1)
    return _followers(graph, text, openings, lasts, np.ones(size - 1, bool))


def _followers(
    graph: Graph, text: str, openings: Operand, lasts: Operand, compared: NDArray[np.bool_]
) -> str:
    """Of `lasts`, those whose opening is how the text ends, at the places that are `compared`."""
    node = graph.node
    tail = node("Unsqueeze", node("Slice", text, [-compared.shape[-1]], [END], [1]), [1])
    differs = graph.cast(node("And", node("Not", node("Equal", tail, openings)), compared), np.int64)
    return node("Where", node("Equal", node("ReduceSum", differs, [2], keepdims=0), 0), lasts, _NOTHING)
