"""Packing GEMM's operands, as float32 or as bfloat16 pairs, whichever the target points at."""

from typing import Any, TypeAlias

from numbaformer.kernels.cpu.simd.bfloat16 import by_kind, pair_neighbours, pair_rows, widened
from numbaformer.kernels.cpu.simd.blocks import ONE, copy_transposed, round_up
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import LINE, Floats, load, load_part, prefetch, store
from numbaformer.kernels.cpu.simd.target import LANES, MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW, SQUARE, VECTOR, TileType

Words: TypeAlias = Any
"""In a kernel's annotations, a pointer to float32 or to pairs."""

_AHEAD = 2048  # words. With few rows of A, the microkernel has had no time to fetch the panel
_TWO_VECTORS = TileType(1, 2 * LANES)


def _copy_down(target: Words, pitch: int, source: Floats, stride: int, k: int, columns: int) -> None:
    for p in range(k):
        for i in range(0, columns, NR):
            store(target + (p * pitch + i), load_part(source + (p * stride + i), ROW, columns - i))


def _pair_down(target: Words, pitch: int, source: Floats, stride: int, k: int, columns: int) -> None:
    for p in range(0, k, 2):
        for i in range(0, columns, NR):
            upper = load_part(source + (p * stride + i), ROW, columns - i)
            lower = load_part(source + ((p + 1) * stride + i), ROW, columns - i if p + 1 < k else 0)
            store(target + (p // 2 * pitch + i), pair_rows(upper, lower))


pack_down = by_kind(_copy_down, _pair_down)
"""Copy a `[k, columns]` block, with zeros up to a whole number of `NR`."""


@inline
def widen_down(target: Floats, pairs: Floats, k: int, shape: TileType) -> None:
    """Copy `k` steps of a panel of bfloat16 as float32, in rows of this shape."""
    for p in range(0, k, 2):
        words = load(pairs + p * (NR // 2), shape)
        prefetch(pairs + (p * (NR // 2) + _AHEAD), shape)
        store(target + p * NR, widened(words, 0))
        store(target + (p + 1) * NR, widened(words, 1))


def _in_place(spare: Words, source: Floats, stride: int, rows: int, k: int) -> tuple[Words, int]:
    return source, stride


def _pair_across(spare: Words, source: Floats, stride: int, rows: int, k: int) -> tuple[Words, int]:
    pitch = round_up(k, 2 * LINE) // 2
    for i in range(rows):
        for p in range(0, k, 2 * LANES):
            values = load_part(source + (i * stride + p), _TWO_VECTORS, k - p)
            store(spare + (i * pitch + p // 2), pair_neighbours(values))
    return spare, pitch


pack_across = by_kind(_in_place, _pair_across)
"""The address and stride of a `[rows, k]` block, which is copied to `spare` if it must be."""


@inline
def panel_pitch(k: int) -> int:
    """From one panel of A to the next, with room for the last store's spare lanes."""
    return k * MR + LINE


@inline
def pack_a_panels(target: Floats, source: Floats, stride: int, rows: int, k: int, spare: Floats) -> None:
    """Copy a `[rows, k]` block as `[rows / MR, k, MR]`, which the microkernel reads from end to end.

    Each store is a whole vector, and the next overwrites what lies past its `MR` elements.
    """
    for row in range(0, rows, MR):
        first, count = source + row * stride, min(LANES, rows - row)
        copy_transposed(first, stride, count, k, ONE, target + row // MR * panel_pitch(k), MR, spare)


@inline
def pack_transposed_a_panels(target: Floats, source: Floats, stride: int, rows: int, k: int) -> None:
    """The same from a `[k, rows]` block. A few rows of it are read at a time, along their length."""
    for first in range(0, k, LANES):
        panel = target + first * MR
        for row in range(0, rows, MR):
            corner = source + (first * stride + row)
            if row % (2 * MR) == 0:
                prefetch(corner + 2 * LANES * stride, SQUARE, stride)
            if first + LANES <= k and row + LANES <= rows:
                store(panel, load(corner, SQUARE, stride), MR)
            else:
                for p in range(min(LANES, k - first)):
                    store(panel + p * MR, load_part(corner + p * stride, VECTOR, rows - row))
            panel += panel_pitch(k)
