"""An encoder's linear layer in int8, on the weights of `int8`, for processors with a dot product.

Their sums have 32 bits, so only ±127 limits a scale. An encoder's outliers are mild, so a group of
activations with one scale can be four times as long. That spares most of the quantising and the scaling.
"""

import math
from typing import Any

import numpy as np

from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.gemm import int8
from numbaformer.kernels.cpu.gemm.int8 import Int8Job, int8_job, prefetch_output, scaled, write_rows
from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import (
    LEAST_STEP,
    OFFSET,
    ROUNDER,
    accumulate_quads,
    as_quads,
    starting_at,
    widened,
)
from numbaformer.kernels.cpu.simd.pointer import (
    CACHE_LINE,
    LINE,
    Floats,
    Integers,
    as_bits,
    as_integers,
    load,
    load_column,
    prefetch,
    store,
)
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import (
    ROW,
    Tile,
    TileType,
    full,
    lane_maximum,
    lane_sum,
    maximum,
    multiply_add,
)
from numbaformer.kernels.protocol import INT8_LEVELS, Buffer, Epilogue
from numbaformer.kernels.protocol import INT8_WIDE_GROUP as GROUP

_QUADS = GROUP // 4
_VALUES, _HALF = TileType(1, GROUP), TileType(1, GROUP // 2)
_SCALE, _START, _RECORD = _QUADS, _QUADS + 1, _QUADS + 2  # a group in scratch memory: its quads, then these
_TILE, _LOW_TILE = TileType(MR, NR), TileType(2, NR)
# Scratch memory, in order: a tile of sums, one of zeros, the rows' dropout hashes, and the records, which
# are `[rows / MR, groups, MR]`.
_ZEROS, _HASHES = MR * NR, 2 * MR * NR
_RECORDS = _HASHES + int8.MOST_ROWS + LINE


@inline
def quantise_group(x: Floats, first_quads: Integers, second_quads: Integers) -> tuple[Any, Any]:
    """Write each half's levels. Gives their step, and their sum, which is NaN if a value is not finite."""
    first, second = load(x, _HALF), load(x + GROUP // 2, _HALF)
    largest = lane_maximum(maximum(abs(first), abs(second)))
    step = max(largest * np.float32(1 / INT8_LEVELS), np.float32(LEAST_STEP))
    inverse = np.float32(1) / step
    first, second = first * inverse + ROUNDER, second * inverse + ROUNDER
    store(first_quads, as_quads(first))
    store(second_quads, as_quads(second))
    return step, lane_sum((first - ROUNDER) + (second - ROUNDER))


@inline
def _record(job: Int8Job, scratch: Floats, row: int) -> Floats:
    """Of a row's first group."""
    return scratch + (_RECORDS + (row // MR * job.groups * MR + row % MR) * _RECORD)


@subroutine
def _quantise_rows(job: Int8Job, top: int, rows: int, scratch: Floats) -> None:
    """Up to an even count, the last is repeated."""
    for row in range(round_up(rows, 2)):
        x, record = job.x + (top + min(row, rows - 1)) * job.k, _record(job, scratch, row)
        for _ in range(job.groups):
            prefetch(x + job.k, _VALUES)
            quads = as_integers(record)
            step, total = quantise_group(x, quads, quads + _QUADS // 2)
            if math.isnan(total):
                step, total = total, np.float32(0)
            record[_SCALE], quads[_START] = step, starting_at(int(total) * -OFFSET, 0)
            x, record = x + GROUP, record + MR * _RECORD


@inline
def _step(products: Tile, shape: TileType, quads: Integers, weights: Integers, coming: Integers) -> Tile:
    prefetch(coming, CACHE_LINE)
    return accumulate_quads(load_column(quads, shape, _RECORD), load(weights, ROW), products)


@inline
def _sum_tile(job: Int8Job, shape: TileType, row: int, column: int, scratch: Floats) -> None:
    """Some of the task's rows times a panel. Meanwhile each tile fetches its own share of the next panel."""
    words = job.groups * _QUADS
    record, panel = _record(job, scratch, row), job.panels + column * words
    coming = panel + (words * NR + row // MR * LINE % NR)
    earlier = scratch + _ZEROS  # were it always the sums, LLVM would keep them in registers too, and spill
    for _ in range(job.groups):
        quads = as_integers(record)
        products = load_column(quads + _START, shape, _RECORD)
        for p in range(0, _QUADS, 2):
            products = _step(products, shape, quads + p, panel, coming)
            products = _step(products, shape, quads + (p + 1), panel + NR, coming + NR)
            panel, coming = panel + 2 * NR, coming + 2 * NR
        steps = load_column(record + _SCALE, shape, _RECORD)
        store(scratch, multiply_add(widened(products), steps, load(earlier, shape, NR)), NR)
        record, earlier = record + MR * _RECORD, scratch


@subroutine
def _write_plain_tile(job: Int8Job, at: int, column: int, sums: Floats) -> None:
    z = scaled(job, load(sums, _TILE, NR), column)
    if job.epilogue.residual:
        store(job.out + at, z + load(job.epilogue.residual + at, _TILE, job.columns), job.columns)
    else:
        store(job.out + at, z, job.columns)


@Kernel
def gemm_int8_wide(job: Int8Job, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    rows = min(job.task_rows, job.rows - top)
    hash_rows(job.epilogue.dropout, top, rows, 0, as_bits(scratch + _HASHES))
    _quantise_rows(job, top, rows, scratch)
    store(scratch + _ZEROS, full(0.0, _TILE), NR)
    for column in range(left, min(left + job.task_columns, job.columns), NR):
        row = 0
        while row < rows:
            height = min(rows - row, MR if rows - row > MR - 2 else 2)
            at = (top + row) * job.columns + column
            for i in range(height):
                prefetch_output(job, at + i * job.columns)
            if height > 2:
                _sum_tile(job, _TILE, row, column, scratch)
            else:
                _sum_tile(job, _LOW_TILE, row, column, scratch)
            if job.plain and height == MR and column + NR <= job.columns:
                _write_plain_tile(job, at, column, scratch)
            else:
                write_rows(job, scratch, top + row, height, column, scratch + (_HASHES + row))
            row += height


def linear(x: Buffer, weight: Packed, bias: Buffer | None, out: Buffer, epilogue: Epilogue) -> None:
    """It leaves the work to `int8` if the groups do not fill k."""
    (rows, columns), k = out.shape, x.shape[1]
    if k % GROUP or not rows:
        return int8.linear(x, weight, bias, out, epilogue)
    shape = int8.task_shape(rows, columns, k, THREADS.size, MR)
    job, tasks = int8_job(x, weight, bias, out, epilogue, GROUP, shape)
    gemm_int8_wide(job, tasks, _RECORDS + job.task_rows * job.groups * _RECORD)
