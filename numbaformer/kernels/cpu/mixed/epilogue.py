"""What happens to a row of sums in mixed precision. It differs from `cpu.epilogue` in what it saves.

The backward pass needs only an activation's slope, and the forward pass has all but computed that. So it
saves the slope in a byte, where float32 saves the activation's input and finds the slope again.
"""

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.epilogue import EpilogueJob, drop
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.int8 import ROUNDER, as_quads, from_quads
from numbaformer.kernels.cpu.simd.pointer import as_integers, load, load_part, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType, full, multiply_add
from numbaformer.kernels.protocol import GELU, GELU_TANH, RELU, TANH

# Every slope lies between -0.13 and 1.13. Its byte holds (slope - 1/2) · SLOPE_LEVELS, so 0 and 1 are exact.
SLOPE_LEVELS = 200
SLOPE_WORDS = NR // 4  # of a row
_SLOPES = TileType(1, SLOPE_WORDS)


@inline
def _value_and_slope(activation: int, z: Tile) -> tuple[Tile, Tile]:
    if activation == RELU:
        return maths.relu(z), maths.relu_slope(z)
    if activation == GELU:
        return maths.gelu(z), maths.gelu_slope(z)
    if activation == GELU_TANH:
        return maths.gelu_tanh(z), maths.gelu_tanh_slope(z)
    if activation == TANH:
        return maths.tanh(z), maths.tanh_slope(z)
    return z, full(1.0, ROW)


@inline
def finish(
    epilogue: EpilogueJob, z: Tile, at: int, slopes: int, column: int, count: int, row_hash: int
) -> Tile:
    """`count` results from offset `at` are real. Their slopes lie at offset `slopes`."""
    if epilogue.saved:
        z, slope = _value_and_slope(epilogue.activation, z)
        levels = multiply_add(slope, SLOPE_LEVELS, ROUNDER - SLOPE_LEVELS // 2)
        store(as_integers(epilogue.saved) + slopes, as_quads(levels))
    if epilogue.slope_at:
        levels = from_quads(load(as_integers(epilogue.slope_at) + slopes, _SLOPES))
        z *= (levels + SLOPE_LEVELS // 2) * (1 / SLOPE_LEVELS)
    if epilogue.dropout.keys:
        z = drop(epilogue.dropout, z, row_hash, column)
    if epilogue.residual:
        z += load_part(epilogue.residual + at, ROW, count)
    return z
