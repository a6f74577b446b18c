"""The ONNX rules of the ops that read the layout, and so must deal with padding.

An op that treats each token by itself has its rule in its own file.
"""

from typing import Any

import numpy as np

from numbaformer import ops
from numbaformer.core.module import Parameter
from numbaformer.core.op import onnx_rule
from numbaformer.export import attention, recurrence, rotation
from numbaformer.export.graph import ExportError, Graph
from numbaformer.export.packing import Packing
from numbaformer.export.padding import END, Padded
from numbaformer.ops.custom import CustomOp, custom

onnx_rule(ops.self_attention)(attention.self_attention)
onnx_rule(ops.cross_attention)(attention.cross_attention)
onnx_rule(ops.recur)(recurrence.recur)
onnx_rule(ops.rotate)(rotation.rotate)


@onnx_rule(ops.embed)
def embed(
    graph: Graph,
    tokens: Padded,
    table: Parameter,
    positions: Parameter | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> str:
    out = graph.rows(table, tokens.value)
    if scale != 1:
        out = graph.node("Mul", out, float(scale))
    if positions is None:
        return out
    return graph.node("Add", out, graph.rows(positions, tokens.padding.positions))


@onnx_rule(ops.embed_positions)
def embed_positions(graph: Graph, like: Padded, table: Parameter) -> str:
    return graph.rows(table, like.padding.positions)


@onnx_rule(ops.embed_segments)
def embed_segments(graph: Graph, tokens: Padded, table: Parameter) -> str:
    padding = tokens.padding

    def given() -> str:
        segments = graph.input("token_type_ids", np.int64, ("batch_size", "sequence_length"))
        return padding.pack(graph.node("Mul", segments, padding.mask))

    if table.shape[0] == 1 or padding.cache is not None:
        return graph.node("Gather", table, graph.node("Mul", tokens.value, 0))
    return graph.node("Gather", table, graph.shared("token_type_ids", given))


@onnx_rule(ops.pool)
def pool(graph: Graph, x: Padded, kind: str = "mean") -> str:
    node, x = graph.node, x.unpacked()
    padding = x.padding
    if padding.cache is not None:
        raise ExportError("pool cannot be exported in a decoder, which sees only its newest tokens")
    weights = graph.cast(padding.mask, np.float32)  # [batch, length]
    if kind == "mean":
        weights = node("Div", weights, graph.cast(node("Max", padding.counts, 1), np.float32))
    else:
        place = 0 if kind == "first" else node("Sub", padding.counts, 1)
        weights = node("Mul", weights, graph.cast(node("Equal", padding.positions, place), np.float32))
    return node("MatMul", node("Unsqueeze", weights, [1]), x.value)


@onnx_rule(ops.unfold)
def unfold(graph: Graph, x: Padded, size: int, stride: int = 1) -> str | Padded:
    node, packing, reach = graph.node, x.padding, size // 2
    if not isinstance(packing, Packing):
        raise ExportError("unfold can be exported only over the tokens of an encoder")
    lengths = packing.pack(node("Mul", packing.mask, packing.counts))  # of each token's sequence
    padded = node("Pad", x.value, [0, reach, 0, 0, reach, 0])
    neighbours = []
    for offset in range(-reach, reach + 1):
        places = node("Add", packing.positions, offset)
        is_inside = node("And", node("GreaterOrEqual", places, 0), node("Less", places, lengths))
        shifted = node("Slice", padded, [reach + offset], [offset - reach or END], [1])
        neighbours.append(node("Where", node("Unsqueeze", is_inside, [2]), shifted, 0.0))
    out = node("Concat", *neighbours, axis=2)
    return out if stride == 1 else packing.strided(out, stride)


@onnx_rule(ops.select)
@onnx_rule(ops.scatter)
def select(graph: Graph, *operands: Any, **options: Any) -> str:
    raise ExportError("select cannot be exported: a graph would freeze its choice of tokens")


@onnx_rule(ops.binary_cross_entropy)
@onnx_rule(ops.contrastive)
@onnx_rule(ops.cross_entropy)
@onnx_rule(ops.position_cross_entropy)
@onnx_rule(ops.soft_cross_entropy)
@onnx_rule(ops.squared_error)
@onnx_rule(ops.total)
def loss(graph: Graph, *operands: Any, **options: Any) -> str:
    """Nothing can use it, so a model may note an auxiliary loss as it goes."""
    return ""


@onnx_rule(custom)
def custom_op(graph: Graph, x: Padded, definition: CustomOp, *others: Any) -> str:
    if definition.onnx is None:
        raise ExportError(f"the custom op {definition.name} has no ONNX rule; give custom_op one as onnx=")
    operands = [each.unpacked().value if isinstance(each, Padded) else each for each in (x, *others)]
    out = definition.onnx(graph, *operands)
    if not isinstance(out, str):
        raise ExportError(f"the ONNX rule of {definition.name} must return a graph.node, not {out!r}")
    return x.padding.pack(out)
