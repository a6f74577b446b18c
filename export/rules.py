"""One ONNX rule for each op, with the op's own signature after the graph.

A rule is called once its op has accepted the same arguments, so it checks none of them. It returns the
result's value, `[batch, length, width]`. What lies at a padded place is finite, and otherwise undefined.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from numbaformer import ops
from numbaformer.core.module import Parameter
from numbaformer.export import recurrence
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.padding import Padded, Padding
from numbaformer.ops.custom import CustomOp, custom

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
_FUSED = 23  # the opset from which attention, rotation and RMSNorm are single operators
_HIDDEN = -1e30  # not -inf, which would make NaN of a query that sees nothing


def rule(op: Callable[..., Any]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[inspect.unwrap(op)] = function
        return function

    return register


@rule(ops.embed)
def embed(
    graph: Graph,
    tokens: Padded,
    table: Parameter,
    positions: Parameter | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> str:
    ids = graph.node("Mul", tokens.value, tokens.padding.new_mask)  # so that any id may serve as padding
    out = graph.node("Mul", graph.node("Gather", table, ids), float(scale))
    if positions is None:
        return out
    return graph.node("Add", out, graph.node("Gather", positions, tokens.padding.positions))


@rule(ops.embed_segments)
def embed_segments(graph: Graph, tokens: Padded, table: Parameter) -> str:
    def given() -> str:
        return graph.input("token_type_ids", np.int64, ("batch_size", "sequence_length"))

    if table.shape[0] == 1 or tokens.padding.cache is not None:
        return graph.node("Gather", table, graph.node("Mul", tokens.value, 0))
    return graph.node(
        "Gather", table, graph.node("Mul", graph.shared(given.__name__, given), tokens.padding.mask)
    )


@rule(ops.linear)
def linear(
    graph: Graph,
    x: Padded,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    dropout: float = 0.0,
    residual: Padded | None = None,
) -> str:
    out = graph.node("MatMul", x.value, graph.transposed(weight))
    if bias is not None:
        out = graph.node("Add", out, bias)
    return out if residual is None else graph.node("Add", out, residual.value)


@rule(ops.feed_forward)
def feed_forward(
    graph: Graph,
    x: Padded,
    w1: Parameter,
    b1: Parameter | None,
    w2: Parameter,
    b2: Parameter | None,
    *,
    activation: str = "relu",
    dropout: float = 0.0,
    residual: Padded | None = None,
) -> str:
    widened = Padded(linear(graph, x, w1, b1), x.padding, w1.shape[0])
    hidden = widened._replace(value=activate(graph, widened, activation))
    return linear(graph, hidden, w2, b2, residual=residual)


@rule(ops.activate)
def activate(graph: Graph, x: Padded, activation: str | None) -> str:
    node, z = graph.node, x.value
    if activation is None:
        return z
    if activation in ("relu", "tanh"):
        return node(activation.capitalize(), z)
    if graph.opset >= _FUSED:
        return node("Gelu", z, approximate="none" if activation == "gelu" else "tanh")
    # Both GELUs are spelled as PyTorch exports them, which runtimes fuse into one kernel.
    if activation == "gelu":
        gate = node("Erf", node("Div", z, math.sqrt(2)))
    else:
        cubic = node("Add", z, node("Mul", node("Pow", z, 3.0), 0.044715))
        gate = node("Tanh", node("Mul", cubic, math.sqrt(2 / math.pi)))
    return node("Mul", node("Mul", z, 0.5), node("Add", gate, 1.0))


@rule(ops.layer_norm)
def layer_norm(graph: Graph, x: Padded, weight: Parameter, bias: Parameter, *, eps: float = 1e-5) -> str:
    # Runtimes may take the variance as E[x²] - E[x]², which is sound only once x is centred.
    centred = graph.node("Sub", x.value, graph.node("ReduceMean", x.value, [-1]))
    return graph.node("LayerNormalization", centred, weight, bias, epsilon=float(eps))


@rule(ops.rms_norm)
def rms_norm(graph: Graph, x: Padded, weight: Parameter, *, eps: float = 1e-5) -> str:
    node = graph.node
    if graph.opset >= _FUSED:
        return node("RMSNormalization", x.value, weight, epsilon=float(eps))
    root = node("Sqrt", node("Add", node("ReduceMean", node("Pow", x.value, 2.0), [-1]), float(eps)))
    return node("Mul", weight, node("Div", x.value, root))


@rule(ops.swiglu)
def swiglu(graph: Graph, x: Padded) -> str:
    gates, values = graph.multiple(2, "Split", x.value, [x.width // 2] * 2, axis=2)
    return graph.node("Mul", graph.node("Mul", gates, graph.node("Sigmoid", gates)), values)


@rule(ops.rotate)
def rotate(graph: Graph, x: Padded, table: Parameter, *, heads: int) -> str:
    node, head_size, turned = graph.node, table.shape[1], heads * table.shape[1]
    fused, own = graph.opset >= _FUSED, node("Slice", x.value, [0], [turned], [2])

    def halves(value: str) -> list[str]:
        return graph.multiple(2, "Split", value, [head_size // 2] * 2, axis=-1)

    def angles() -> str:
        rows = node("Gather", table, x.padding.positions)
        return rows if fused else node("Unsqueeze", rows, [2])

    cosines, sines = halves(graph.shared((table, x.padding), angles))
    if fused:
        rotated = node("RotaryEmbedding", own, cosines, sines, num_heads=heads)
    else:
        first, second = halves(node("Reshape", own, [0, 0, heads, head_size]))
        pairs = (
            node("Sub", node("Mul", first, cosines), node("Mul", second, sines)),
            node("Add", node("Mul", second, cosines), node("Mul", first, sines)),
        )
        rotated = node("Reshape", node("Concat", *pairs, axis=3), [0, 0, turned])
    return node("Concat", rotated, node("Slice", x.value, [turned], [x.width], [2]), axis=2)


@rule(ops.select)
def select(graph: Graph, x: Padded, chosen: Any) -> str:
    raise ExportError("select cannot be exported: a graph would freeze its choice of tokens")


@rule(ops.add)
def add(graph: Graph, x: Padded, y: Padded) -> str:
    return graph.node("Add", x.value, y.value)


@rule(ops.dropout)
def dropout(graph: Graph, x: Padded, rate: float) -> str:
    return x.value


@rule(ops.concatenate)
def concatenate(graph: Graph, x: Padded, *others: Padded) -> str:
    return graph.node("Concat", *(part.value for part in (x, *others)), axis=2)


@rule(ops.pool)
def pool(graph: Graph, x: Padded, kind: str = "mean") -> str:
    node, padding = graph.node, x.padding
    if padding.cache is not None:
        raise ExportError("pool cannot be exported in a decoder, which sees only its newest tokens")
    shares = graph.cast(padding.mask, np.float32)  # [batch, length]
    if kind == "mean":
        shares = node("Div", shares, graph.cast(node("Max", padding.counts, 1), np.float32))
    else:
        place = 0 if kind == "first" else node("Sub", padding.counts, 1)
        shares = node("Mul", shares, graph.cast(node("Equal", padding.positions, place), np.float32))
    return node("MatMul", node("Unsqueeze", shares, [1]), x.value)


@rule(ops.self_attention)
def self_attention(
    graph: Graph,
    qkv: Padded,
    *,
    heads: int,
    key_heads: int | None = None,
    causal: bool = False,
    window: int | None = None,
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
    bias = _mask_bias(graph, padding, causal, window)
    return _attend(graph, queries, pairs, bias, heads, key_heads, head_size)


@rule(ops.cross_attention)
def cross_attention(
    graph: Graph,
    queries: Padded,
    memory: Padded,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    heads: int,
    dropout: float = 0.0,
) -> str:
    head_size, cache = queries.width // heads, queries.padding.cache
    key_heads = weight.shape[0] // (2 * head_size)
    if memory.padding.cache is not None:
        raise ExportError("a decoder's own tokens cannot be the memory of cross-attention")

    def project() -> list[str]:
        return _split_heads(graph, linear(graph, memory, weight, bias), [key_heads, key_heads], head_size)

    def has_tokens() -> str:
        filled = graph.cast(graph.node("Min", memory.padding.counts, 1), np.float32)
        return graph.node("Unsqueeze", filled, [2])

    pairs = project() if cache is None else cache.recall(project, key_heads, head_size)
    (by_head,) = _split_heads(graph, queries.value, [heads], head_size)
    out = _attend(graph, by_head, pairs, _mask_bias(graph, memory.padding), heads, key_heads, head_size)
    return graph.node("Mul", out, graph.shared((has_tokens.__name__, memory.padding), has_tokens))


rule(ops.recur)(recurrence.recur)


@rule(ops.cross_entropy)
def cross_entropy(graph: Graph, *operands: Any, **options: Any) -> str:
    raise ExportError("cross_entropy is for training; the module's call must return logits, not a loss")


@rule(custom)
def custom_op(graph: Graph, x: Padded, definition: CustomOp, *others: Any) -> str:
    if definition.onnx is None:
        raise ExportError(f"the custom op {definition.name} has no ONNX rule; give custom_op one as onnx=")
    operands = [operand.value if isinstance(operand, Padded) else operand for operand in (x, *others)]
    out = definition.onnx(graph, *operands)
    if not isinstance(out, str):
        raise ExportError(f"the ONNX rule of {definition.name} must return a graph.node, not {out!r}")
    return out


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
        rows = slice(start, start := start + count * head_size)
        shift = None if bias is None or name == "key" else graph.part(bias, rows, name)
        found += _split_heads(
            graph, linear(graph, x, graph.part(weight, rows, name), shift), [count], head_size
        )
    return found


def _mask_bias(graph: Graph, padding: Padding, causal: bool = False, window: int | None = None) -> str:
    """`[batch, 1, queries or 1, keys]`: 0 where a key is visible."""
    node = graph.node

    def build() -> str:
        visible = node("Unsqueeze", graph.cast(padding.mask, np.bool_), [1, 2])
        if causal or window is not None:
            queries = node("Unsqueeze", padding.positions, [1, 3])
            distance = node("Sub", queries, node("Unsqueeze", padding.key_positions, [1, 2]))
            if causal:
                visible = node("And", visible, node("GreaterOrEqual", distance, 0))
            if window is not None:
                visible = node("And", visible, node("Less", node("Abs", distance), min(window, 2**62)))
        return node("Where", visible, 0.0, _HIDDEN)

    return graph.shared((padding, causal, window), build)


def _attend(
    graph: Graph, queries: str, pairs: list[str], bias: str, heads: int, key_heads: int, head_size: int
) -> str:
    node, (keys, values) = graph.node, pairs

    def by_head(left: str, right: str) -> str:
        """left · right. Heads that share a key head are stacked as further rows, so no key is copied."""
        if key_heads == heads:
            return node("MatMul", left, right)
        inner, outer = node("Shape", right, start=2, end=3), node("Shape", right, start=3)
        stacked = node("Reshape", left, node("Concat", [0, key_heads, -1], inner, axis=0))
        return node("Reshape", node("MatMul", stacked, right), node("Concat", [0, heads, -1], outer, axis=0))

    if graph.opset >= _FUSED:  # it wants a row of the mask for each query
        rows = node("Concat", [1, 1], node("Shape", queries, start=2, end=3), [1], axis=0)
        gathered = node("Attention", queries, keys, values, node("Expand", bias, rows))
    else:
        # Reshaping keeps this transpose apart from that of the heads, so it is fused into the product.
        keys = node("Reshape", keys, [0, 0, -1, head_size])
        scores = by_head(node("Mul", queries, head_size**-0.5), node("Transpose", keys, perm=[0, 1, 3, 2]))
        gathered = by_head(node("Softmax", node("Add", scores, bias), axis=-1), values)
    return node("Reshape", node("Transpose", gathered, perm=[0, 2, 1, 3]), [0, 0, heads * head_size])
