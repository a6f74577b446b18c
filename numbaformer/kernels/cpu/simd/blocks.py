"""Finding, clearing and transposing blocks of a buffer."""

from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Floats, load, load_part, store, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import SQUARE, VECTOR, full, transposed
from numbaformer.kernels.protocol import Columns

ONE: Any = np.float32(1)  # a plain 1.0 is a float64, for which a subroutine would be compiled again


class Matrix(NamedTuple):
    data: Floats
    start: int
    stride: int
    rows: int


def matrix(columns: Columns) -> Matrix:
    return Matrix(columns.buffer, columns.start, columns.buffer.shape[1], len(columns.buffer))


@inline
def corner(source: Matrix, row: int, column: int) -> Floats:
    return source.data + (row * source.stride + source.start + column)


@inline
def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


@subroutine
def clear(target: Floats, stride: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            store_part(target + (row * stride + column), full(0.0, VECTOR), columns - column)


@subroutine
def copy_transposed(
    source: Floats,
    stride: int,
    rows: int,
    columns: int,
    scale: float,
    target: Floats,
    pitch: int,
    spare: Floats,
) -> None:
    """target [columns, pitch] = scale · sourceᵀ, with zeros up to a whole square. `spare` holds a square."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            corner, step = source + (row * stride + column), stride
            if row + LANES > rows or column + LANES > columns:
                for i in range(LANES):
                    count = columns - column if row + i < rows else 0
                    store(spare + i * LANES, load_part(corner + i * stride, VECTOR, count))
                corner, step = spare, LANES
            store(target + (column * pitch + row), transposed(load(corner, SQUARE, step)) * scale, pitch)
