"""RoPE in ONNX."""

import math

import numpy as np

from numbaformer.core.module import Parameter
from numbaformer.core.op import FUSED_OPSET
from numbaformer.export.graph import Graph
from numbaformer.export.padding import Padded


def rotate(graph: Graph, x: Padded, table: Parameter, *, heads: int) -> str:
    """x · cosines + (x with each head's halves swapped) · sines, where an unturned feature has 1 and 0."""
    node, half = graph.node, table.shape[1] // 2
    angles = graph.shared((table, x.padding), lambda: node("Gather", table, x.padding.positions))
    if graph.opset >= FUSED_OPSET:
        return _fused(graph, x, angles, heads, half)

    # Features move in blocks, of which a half has `count`.
    block = math.gcd(x.width, half)
    count, blocks = half // block, np.arange(x.width // block)
    is_turned, is_first, within = blocks < 2 * heads * count, blocks // count % 2 == 0, blocks % count

    def factors(of_turned: np.ndarray, otherwise: float) -> str:
        """`[batch, length, blocks, block]`, from the cosines, the sines and their negatives."""
        own = node("Reshape", angles, [0, 0, 2 * count, block])
        choices = node("Concat", own, node("Neg", own), axis=2)
        choices = node("Pad", choices, [0, 1], otherwise, [2])
        return node("Gather", choices, np.where(is_turned, of_turned, 4 * count), axis=2)

    key = angles, heads, x.width
    cosines = graph.shared((*key, "cosines"), lambda: factors(within, 1.0))
    sines = graph.shared((*key, "sines"), lambda: factors(within + count * np.where(is_first, 3, 1), 0.0))
    features = node("Reshape", x.value, [0, 0, len(blocks), block])
    partners = np.where(is_turned, blocks + np.where(is_first, count, -count), blocks)
    swapped = node("Gather", features, partners, axis=2)
    rotated = node("Add", node("Mul", features, cosines), node("Mul", swapped, sines))
    return node("Reshape", rotated, [0, 0, x.width])


def _fused(graph: Graph, x: Padded, angles: str, heads: int, half: int) -> str:
    node, turned = graph.node, 2 * half * heads
    cosines = graph.shared((angles, "cosines"), lambda: node("Slice", angles, [0], [half], [2]))
    sines = graph.shared((angles, "sines"), lambda: node("Slice", angles, [half], [2 * half], [2]))
    own = node("Slice", x.value, [0], [turned], [2])
    rotated = node("RotaryEmbedding", own, cosines, sines, num_heads=heads)
    return node("Concat", rotated, node("Slice", x.value, [turned], [x.width], [2]), axis=2)
