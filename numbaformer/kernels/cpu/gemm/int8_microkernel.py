"""The microkernel of every 8-bit GEMM: a tile of integer sums stays in registers, over one group of k."""

from numbaformer.kernels.cpu.gemm.microkernel import Strided
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.int8 import accumulate_quads
from numbaformer.kernels.cpu.simd.pointer import Integers, load, load_column
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType


@inline
def _step(sums: Tile, shape: TileType, p: int, a: Strided, b: Integers) -> Tile:
    column = load_column(a.corner + p * a.k_stride, shape, a.row_stride)
    return accumulate_quads(column, load(b + p * NR, ROW), sums)


@inline
def _four_steps(sums: Tile, shape: TileType, p: int, a: Strided, b: Integers) -> Tile:
    sums = _step(_step(sums, shape, p, a, b), shape, p + 1, a, b)
    return _step(_step(sums, shape, p + 2, a, b), shape, p + 3, a, b)


@inline
def eight_steps(sums: Tile, shape: TileType, p: int, a: Strided, b: Integers) -> Tile:
    """sums + quads `p` to `p` + 7 of A's rows · those of a panel of B."""
    return _four_steps(_four_steps(sums, shape, p, a, b), shape, p + 4, a, b)
