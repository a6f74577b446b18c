"""Attention in ONNX, over padded batches with a mask."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.op import FUSED_OPSET
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.padding import Padded, Padding
from numbaformer.ops.attention import PositionBias, count_key_heads
from numbaformer.ops.linear import linear_nodes

_HIDDEN = -1e30  # not -inf, which would make NaN of a query that sees nothing


class _Heads(NamedTuple):
    query_heads: int
    key_heads: int
    size: int
    scale: float  # of the scores


def self_attention(
    graph: Graph,
    qkv: Padded,
    *,
    heads: int,
    key_heads: int | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    bias: PositionBias | None = None,
    dropout: float = 0.0,
) -> str:
    padding, key_heads = qkv.padding, key_heads or heads
    head_size = qkv.width // (heads + 2 * key_heads)
    queries, *pairs = padding.by_head(qkv.value, [heads, key_heads, key_heads], head_size)
    if padding.cache is not None:
        if not causal:
            raise ExportError("a decoder's self-attention must be causal, or its past could not be cached")
        pairs = padding.cache.extend(pairs, key_heads, head_size)
    added = mask = _mask_bias(graph, padding.by_place, causal, window)
    if bias is not None:
        added = graph.shared(
            (mask, bias), lambda: graph.node("Add", mask, _position_bias(graph, padding.by_place, bias))
        )
    shape = _Heads(heads, key_heads, head_size, float(scale or head_size**-0.5))
    return padding.by_token(_attend(graph, queries, pairs, added, shape, padding), heads, head_size)


def cross_attention(
    graph: Graph,
    queries: Padded,
    memory: Padded,
    weight: Parameter | Callable[[Padded], Padded],
    bias: Parameter | None = None,
    *,
    heads: int,
    key_heads: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> str:
    head_size, cache = queries.width // heads, queries.padding.cache
    groups = count_key_heads(weight, head_size, key_heads or heads)
    if memory.padding.cache is not None:
        raise ExportError("a decoder's own tokens cannot be the memory of cross-attention")

    def project() -> list[str]:
        if isinstance(weight, Parameter):
            pairs = linear_nodes(graph, memory.value, weight, bias)
        else:
            pairs = weight(memory).value
        return memory.padding.by_head(pairs, [groups, groups], head_size)

    def has_tokens() -> str:
        filled = graph.cast(graph.node("Min", memory.padding.counts, 1), np.float32)
        return graph.node("Unsqueeze", filled, [2, 3])

    pairs = project() if cache is None else cache.recall(project, groups, head_size)
    (by_head,) = queries.padding.by_head(queries.value, [heads], head_size)
    shape = _Heads(heads, groups, head_size, float(scale or head_size**-0.5))
    out = _attend(graph, by_head, pairs, _mask_bias(graph, memory.padding.by_place), shape, queries.padding)
    out = graph.node("Mul", out, graph.shared((has_tokens.__name__, memory.padding), has_tokens))
    return queries.padding.by_token(out, heads, head_size)


def _mask_bias(graph: Graph, padding: Padding, causal: bool = False, window: int | None = None) -> str:
    """`[batch, 1, queries or 1, keys]`: 0 where a key is visible."""
    node = graph.node

    def build() -> str:
        visible = node("Unsqueeze", padding.is_token, [1, 2])
        if causal or window is not None:
            distance = node("Unsqueeze", padding.distances, [1])
            if causal:
                visible = node("And", visible, node("LessOrEqual", distance, 0))
            if window is not None:
                visible = node("And", visible, node("Less", node("Abs", distance), min(window, 2**62)))
        return node("Where", visible, 0.0, _HIDDEN)

    return graph.shared((padding, causal, window), build)


def _position_bias(graph: Graph, padding: Padding, bias: PositionBias) -> str:
    """`[batch, heads, queries, keys]`."""
    node, reach = graph.node, len(bias.buckets) // 2
    buckets = node("Gather", bias.buckets, node("Add", node("Clip", padding.distances, -reach, reach), reach))
    return node("Transpose", node("Gather", bias.table, buckets), perm=[0, 3, 1, 2])


def _attend(
    graph: Graph, queries: str, pairs: list[str], bias: str, heads: _Heads, of_queries: Padding
) -> str:
    """softmax(scale · queries · keysᵀ + bias) · values, by head."""
    node, (keys, values) = graph.node, pairs
    group = heads.query_heads // heads.key_heads

    def for_each_query(copies: int) -> str:
        """`[batch, copies, queries, keys]`, if the bias has fewer."""
        length = node("Shape", queries, start=2, end=3)
        return node("Expand", bias, node("Concat", [1, copies], length, [1], axis=0))

    def stacked_bias() -> str:
        shape = node("Concat", [0, heads.key_heads, -1], node("Shape", bias, start=3), axis=0)
        return node("Reshape", for_each_query(heads.query_heads), shape)

    if graph.opset >= FUSED_OPSET:
        mask = graph.shared((bias, of_queries), lambda: for_each_query(1))
        return node("Attention", queries, keys, values, mask, scale=heads.scale)

    added, rows = bias, queries
    if group > 1:  # the heads that share a key head are stacked as further rows, so that no key is copied
        rows = node("Reshape", queries, [0, heads.key_heads, -1, heads.size])
        added = graph.shared((bias, of_queries, heads), stacked_bias)
    scores = node("MatMul", node("Mul", rows, heads.scale), node("Transpose", keys, perm=[0, 1, 3, 2]))
    gathered = node("MatMul", node("Softmax", node("Add", scores, added), axis=-1), values)
    return node("Reshape", gathered, [0, heads.query_heads, -1, heads.size]) if group > 1 else gathered
