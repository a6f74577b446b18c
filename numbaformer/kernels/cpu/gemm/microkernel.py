"""GEMM's microkernel: an MR x NR tile of sums stays in registers and steps down a `[k, NR]` panel of B."""

from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.packing import Words
from numbaformer.kernels.cpu.simd.bfloat16 import accumulate
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import LINE, load, load_column, prefetch
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType

TILE = TileType(MR, NR)
TWO_ROWS = TileType(2, NR)  # for the bottom edge
UNROLL = 4  # steps that share the cost of a loop's counting and prefetching
PACKED_UNROLL = 2 * UNROLL  # a packed A needs no prefetching, so more can
FETCHED = min(NR, 2 * LINE)  # elements in one prefetch
_FETCHED_LINES = TileType(1, FETCHED)


class Strided(NamedTuple):
    """Element (i, p) of a block of A is at `corner + i · row_stride + p · k_stride`."""

    corner: Words
    row_stride: int
    k_stride: int


class Prefetch(NamedTuple):
    """At step p, the lines at `start + p · stride` are brought into the cache."""

    start: Words
    stride: int


@inline
def rank_one_update(sums: Tile, shape: TileType, p: int, a: Strided, b: Words) -> Tile:
    """sums + column p of A · row p of B."""
    column = load_column(a.corner + p * a.k_stride, shape, a.row_stride)
    return accumulate(column, load(b + p * NR, ROW), sums)


@inline
def _two_updates(sums: Tile, shape: TileType, p: int, a: Strided, b: Words) -> Tile:
    return rank_one_update(rank_one_update(sums, shape, p, a, b), shape, p + 1, a, b)


@inline
def microkernel(
    sums: Tile, shape: TileType, p: int, end: int, a: Strided, b: Words, first: Prefetch, second: Prefetch
) -> Tile:
    """Steps `p` to `end`, a multiple of UNROLL, with a prefetch after every two."""
    while p < end:
        sums = _two_updates(sums, shape, p, a, b)
        prefetch(first.start + p * first.stride, _FETCHED_LINES)
        sums = _two_updates(sums, shape, p + 2, a, b)
        prefetch(second.start + p * second.stride, _FETCHED_LINES)
        p += UNROLL
    return sums


@inline
def packed_microkernel(sums: Tile, end: int, a_panel: Words, b: Words, next_b: Prefetch) -> Tile:
    """The same for an A that is packed as `[k, MR]`, and a multiple of PACKED_UNROLL steps."""
    a, p = Strided(a_panel, 1, MR), 0
    while p < end:
        prefetch(next_b.start + p * next_b.stride, _FETCHED_LINES)
        sums = _two_updates(_two_updates(sums, TILE, p, a, b), TILE, p + 2, a, b)
        sums = _two_updates(_two_updates(sums, TILE, p + 4, a, b), TILE, p + 6, a, b)
        p += PACKED_UNROLL
    return sums
