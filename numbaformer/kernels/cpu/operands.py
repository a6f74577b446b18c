"""Laying out the multiply's operands, as float32 or as bfloat16 pairs, whichever the target points at."""

from typing import Any, TypeAlias

from numbaformer.kernels.cpu.bfloat16 import by_kind, pair_neighbours, pair_rows
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.moves import ONE, copy_transposed, round_up
from numbaformer.kernels.cpu.pointer import LINE, Floats, load_part, store
from numbaformer.kernels.cpu.target import COLUMNS, LANES, ROWS
from numbaformer.kernels.cpu.tile import ROW, TileType

Words: TypeAlias = Any
"""In a kernel's annotations, a pointer to float32 or to pairs."""

_TWO_VECTORS = TileType(1, 2 * LANES)


def _copy_down(target: Words, pitch: int, source: Floats, stride: int, depth: int, columns: int) -> None:
    for k in range(depth):
        for i in range(0, columns, COLUMNS):
            store(target + (k * pitch + i), load_part(source + (k * stride + i), ROW, columns - i))


def _pair_down(target: Words, pitch: int, source: Floats, stride: int, depth: int, columns: int) -> None:
    for k in range(0, depth, 2):
        for i in range(0, columns, COLUMNS):
            upper = load_part(source + (k * stride + i), ROW, columns - i)
            lower = load_part(source + ((k + 1) * stride + i), ROW, columns - i if k + 1 < depth else 0)
            store(target + (k // 2 * pitch + i), pair_rows(upper, lower))


pack_down = by_kind(_copy_down, _pair_down)
"""Copy a `[depth, columns]` block, with zeros up to a whole number of `COLUMNS`."""


def _in_place(spare: Words, source: Floats, stride: int, rows: int, depth: int) -> tuple[Words, int]:
    return source, stride


def _pair_across(spare: Words, source: Floats, stride: int, rows: int, depth: int) -> tuple[Words, int]:
    pitch = round_up(depth, 2 * LINE) // 2
    for i in range(rows):
        for k in range(0, depth, 2 * LANES):
            values = load_part(source + (i * stride + k), _TWO_VECTORS, depth - k)
            store(spare + (i * pitch + k // 2), pair_neighbours(values))
    return spare, pitch


pack_across = by_kind(_in_place, _pair_across)
"""The address and stride of a `[rows, depth]` block, which is copied to `spare` if it must be."""


@inline
def pack_strips(target: Floats, source: Floats, stride: int, rows: int, depth: int, spare: Floats) -> None:
    """Copy a `[rows, depth]` block as `[rows / ROWS, depth, ROWS]`, which a tile reads from end to end.

    Each store is a whole vector, and the next overwrites what lies past its `ROWS` elements.
    """
    for row in range(0, rows, ROWS):
        first, count = source + row * stride, min(LANES, rows - row)
        copy_transposed(first, stride, count, depth, ONE, target + row * depth, ROWS, spare)
