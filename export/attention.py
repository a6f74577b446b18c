"""Attention in ONNX, over padded batches with a mask."""

from collections.abc import Callable

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.op import FUSED_OPSET
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.padding import Padded, Padding
from numbaformer.ops.attention import PositionBias, count_key_heads
from numbaformer.ops.linear import linear_nodes

_HIDDEN = -1e30  # not -inf, which would make NaN of a query that sees nothing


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
    if qkv.projection and padding.cache is None:
        queries, *pairs = _project_apart(graph, heads, key_heads, head_size, *qkv.projection)
    else:
        queries, *pairs = _split_heads(graph, qkv.value, [heads, key_heads, key_heads], head_size)
    if padding.cache is not None:
        if not causal:
            raise ExportError("a decoder's self-attention must be causal, or its past could not be cached")
        pairs = padding.cache.extend(pairs, key_heads, head_size)
    added = _mask_bias(graph, padding, causal, window)
    if bias is not None:
        added = graph.shared(
            (added, bias), lambda: graph.node("Add", added, _position_bias(graph, padding, bias))
        )
    return _attend(graph, queries, pairs, added, heads, key_heads, head_size, scale)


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
        return _split_heads(graph, pairs, [groups, groups], head_size)

    def has_tokens() -> str:
        filled = graph.cast(graph.node("Min", memory.padding.counts, 1), np.float32)
        return graph.node("Unsqueeze", filled, [2])

    pairs = project() if cache is None else cache.recall(project, groups, head_size)
    (by_head,) = _split_heads(graph, queries.value, [heads], head_size)
    out = _attend(graph, by_head, pairs, _mask_bias(graph, memory.padding), heads, groups, head_size, scale)
    return graph.node("Mul", out, graph.shared((has_tokens.__name__, memory.padding), has_tokens))


def _split_heads(graph: Graph, value: str, heads: list[int], head_size: int) -> list[str]:
    """Adjacent groups of heads, each as `[batch, heads, length, head_size]`."""
    by_token = graph.node("Reshape", value, [0, 0, sum(heads), head_size])
    by_head = graph.node("Transpose", by_token, perm=[0, 2, 1, 3])
    return graph.multiple(len(heads), "Split", by_head, heads, axis=1) if heads[1:] else [by_head]


def _project_apart(
    graph: Graph,
    heads: int,
    key_heads: int,
    head_size: int,
    x: Padded,
    weight: Parameter,
    bias: Parameter | None = None,
) -> list[str]:
    """Queries, keys and values by head, from a product each: a runtime would split one product by copying it.

    The keys' bias adds the same to all of a query's scores, so the softmax does not need it.
    """
    found, start = [], 0
    for name, count in (("query", heads), ("key", key_heads), ("value", key_heads)):
        rows = slice(start, start + count * head_size)
        start = rows.stop
        shift = None if bias is None or name == "key" else graph.part(bias, rows, name)
        projected = linear_nodes(graph, x.value, graph.part(weight, rows, name), shift)
        found += _split_heads(graph, projected, [count], head_size)
    return found


def _mask_bias(graph: Graph, padding: Padding, causal: bool = False, window: int | None = None) -> str:
    """`[batch, 1, queries or 1, keys]`: 0 where a key is visible."""
    node = graph.node

    def build() -> str:
        visible = node("Unsqueeze", graph.cast(padding.mask, np.bool_), [1, 2])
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
    graph: Graph,
    queries: str,
    pairs: list[str],
    bias: str,
    heads: int,
    key_heads: int,
    head_size: int,
    scale: float | None,
) -> str:
    node, (keys, values), factor = graph.node, pairs, float(scale or head_size**-0.5)

    def by_head(left: str, right: str) -> str:
        """left · right. Heads that share a key head are stacked as further rows, so no key is copied."""
        if key_heads == heads:
            return node("MatMul", left, right)
        inner, outer = node("Shape", right, start=2, end=3), node("Shape", right, start=3)
        stacked = node("Reshape", left, node("Concat", [0, key_heads, -1], inner, axis=0))
        return node("Reshape", node("MatMul", stacked, right), node("Concat", [0, heads, -1], outer, axis=0))

    if graph.opset >= FUSED_OPSET:  # it wants a row of the mask for each query
        rows = node("Concat", [1, 1], node("Shape", queries, start=2, end=3), [1], axis=0)
        gathered = node("Attention", queries, keys, values, node("Expand", bias, rows), scale=factor)
    else:
        # Reshaping keeps this transpose apart from that of the heads, so it is fused into the product.
        keys = node("Reshape", keys, [0, 0, -1, head_size])
        scores = by_head(node("Mul", queries, factor), node("Transpose", keys, perm=[0, 1, 3, 2]))
        gathered = by_head(node("Softmax", node("Add", scores, bias), axis=-1), values)
    return node("Reshape", node("Transpose", gathered, perm=[0, 2, 1, 3]), [0, 0, heads * head_size])
