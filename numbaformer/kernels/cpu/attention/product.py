"""The small matrix products of attention, whose operands are read where they lie."""

from typing import NamedTuple

from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Floats, load, load_column, store, store_corner
from numbaformer.kernels.cpu.simd.target import AVX2, LANES, TUNING
from numbaformer.kernels.cpu.simd.tile import VECTOR, Tile, TileType, full, multiply_add, row_offsets

COLUMNS = 2 * LANES  # of a wide tile
TALL_ROWS = 6 if TUNING is AVX2 else 8  # AVX2's 16 registers hold no more beside the operands
SHORT_ROWS, _NARROW_ROWS = 4, 8  # eight sums are the fewest that keep two FMA units busy

WIDE_ROW = TileType(1, COLUMNS)
_TALL, _SHORT = TileType(TALL_ROWS, COLUMNS), TileType(SHORT_ROWS, COLUMNS)
_NARROW = TileType(_NARROW_ROWS, LANES)


class Rows(NamedTuple):
    """Element (i, j) is at `first + i · stride + j`."""

    first: Floats
    stride: int


class Strided(NamedTuple):
    """Element (i, k) is at `first + i · row_stride + k · k_stride`, so it can be a transpose."""

    first: Floats
    row_stride: int
    k_stride: int


@inline
def _tile_product(shape: TileType, row: TileType, rows: int, depth: int, a: Strided, b: Rows) -> Tile:
    offsets = row_offsets(shape, rows, a.row_stride)
    sums = full(0.0, shape)
    for k in range(depth):
        column = load_column(a.first + k * a.k_stride, shape, offsets)
        sums = multiply_add(column, load(b.first + k * b.stride, row), sums)
    return sums


@inline
def _wide_tiles(
    shape: TileType, out: Rows, add: bool, rows: int, columns: int, depth: int, a: Strided, b: Rows
) -> None:
    """A row of tiles. If they are too tall, the last row is found and stored more than once."""
    offsets = row_offsets(shape, rows, out.stride)
    for column in range(0, columns, COLUMNS):
        sums = _tile_product(shape, WIDE_ROW, rows, depth, a, Rows(b.first + column, b.stride))
        if add:
            sums += load(out.first + column, shape, offsets)
        store(out.first + column, sums, offsets)


@inline
def is_short(rows: int) -> bool:
    """Whether the next tile of so many rows is a short one, which then wastes fewer."""
    return rows <= SHORT_ROWS or TALL_ROWS < rows <= 2 * SHORT_ROWS


@subroutine
def product(out: Rows, add: bool, rows: int, columns: int, depth: int, a: Strided, b: Rows) -> None:
    """Set `out` [rows, columns] to A · B, or add that to it. B's rows are read in whole vectors."""
    wide = columns - columns % COLUMNS
    row = 0
    while wide and row < rows:
        left = rows - row
        target = Rows(out.first + row * out.stride, out.stride)
        source = Strided(a.first + row * a.row_stride, a.row_stride, a.k_stride)
        if is_short(left):
            _wide_tiles(_SHORT, target, add, left, wide, depth, source, b)
            row += SHORT_ROWS
        else:
            _wide_tiles(_TALL, target, add, left, wide, depth, source, b)
            row += TALL_ROWS
    for column in range(wide, columns, LANES):
        for row in range(0, rows, _NARROW_ROWS):
            source = Strided(a.first + row * a.row_stride, a.row_stride, a.k_stride)
            sums = _tile_product(_NARROW, VECTOR, rows - row, depth, source, Rows(b.first + column, b.stride))
            corner = out.first + (row * out.stride + column)
            store_corner(corner, sums, out.stride, rows - row, columns - column, add)
