"""An encoder's linear layer in int8, in AMX's registers, on the weights of `int8`.

Sums must leave the registers to be scaled, which takes longer than finding 32 terms of them. So the groups
of activations are the long ones of `int8_wide`. Half of one fills a register's row.
"""

import numpy as np

from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.gemm import int8
from numbaformer.kernels.cpu.gemm.int8 import Int8Job, int8_job, prefetch_output, write_rows
from numbaformer.kernels.cpu.gemm.int8_wide import quantise_group
from numbaformer.kernels.cpu.gemm.linear import plan_blocks
from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.amx import AREA, GRID, SIDE
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import OFFSET, widened
from numbaformer.kernels.cpu.simd.pointer import (
    LINE,
    Floats,
    Integers,
    as_bits,
    as_integers,
    load,
    prefetch,
    store,
)
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import (
    ROW,
    TileType,
    full,
    multiply_add,
)
from numbaformer.kernels.protocol import INT8_WIDE_GROUP as GROUP
from numbaformer.kernels.protocol import Buffer, Epilogue

_WORDS = GROUP // 4 * NR  # of a group in a panel
_MOST_ROWS = 3 * GRID  # of a task. With more, writing a column of results touches too many pages
_FETCHED_ROWS = 8  # of the results, in an iteration
_FETCHED_WORDS = _WORDS * GRID // (2 * _MOST_ROWS)  # of a group in the next panel, that an iteration fetches
_FETCHED = TileType(1, _FETCHED_WORDS)
# Scratch memory, in order: sums, products, the rows' dropout hashes, their groups' scales, and their quads.
_PRODUCTS = GRID * NR
_HASHES = 2 * GRID * NR
_SCALES = _HASHES + _MOST_ROWS + LINE


@inline
def _scale(job: Int8Job, scratch: Floats, row: int, group: int) -> Floats:
    """A group's step, and then what takes the weights' offset back out of its sums."""
    return scratch + (_SCALES + 2 * (row * job.groups + group))


@inline
def _quads(job: Int8Job, scratch: Floats, row: int, group: int) -> Integers:
    """In `[rows / SIDE, groups, 2 halves, SIDE, SIDE]`."""
    squares = as_integers(_scale(job, scratch, job.task_rows, 0))
    return squares + ((row // SIDE * job.groups + group) * 2 * AREA + row % SIDE * SIDE)


@subroutine
def _quantise_rows(job: Int8Job, top: int, rows: int, scratch: Floats) -> None:
    for row in range(rows):
        for group in range(job.groups):
            x = job.x + ((top + row) * job.k + group * GROUP)
            quads, scale = _quads(job, scratch, row, group), _scale(job, scratch, row, group)
            step, total = quantise_group(x, quads, quads + AREA)
            scale[0], scale[1] = step, total * np.float32(-OFFSET)


@inline
def _add_scaled(job: Int8Job, row: int, height: int, group: int, scratch: Floats) -> None:
    for i in range(height):
        sums, scale = scratch + i * NR, _scale(job, scratch, row + i, group)
        products = widened(load(as_integers(sums + _PRODUCTS), ROW)) + scale[1]
        store(sums, multiply_add(products, scale[0], load(sums, ROW) if group else full(0.0, ROW)))


@inline
def _sum_grids(job: Int8Job, top: int, row: int, height: int, column: int, scratch: Floats) -> None:
    """Multiply `height` of a task's rows by the panel at `column`."""
    panel, warmed = job.panels + column * job.k // 4, 0
    for group in range(job.groups):
        upper, lower = _quads(job, scratch, row, group), _quads(job, scratch, row + SIDE, group)
        for half in range(0, NR, GRID):
            amx.clear_grid()
            amx.add_to_grid(upper, lower, panel + half, height > SIDE)
            for _ in range(min(_FETCHED_ROWS, height - warmed)):
                prefetch_output(job, (top + row + warmed) * job.columns + column)
                warmed += 1
            amx.add_to_grid(upper + AREA, lower + AREA, panel + (SIDE * NR + half), height > SIDE)
            prefetch(panel + (job.groups * _WORDS + (2 * row + half) // GRID * _FETCHED_WORDS), _FETCHED)
            amx.spill_grid(scratch + (_PRODUCTS + half))
        _add_scaled(job, row, height, group, scratch)
        panel += _WORDS


@Kernel
def gemm_amx_int8(job: Int8Job, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    rows = min(job.task_rows, job.rows - top)
    hash_rows(job.epilogue.dropout, top, rows, 0, as_bits(scratch + _HASHES))
    _quantise_rows(job, top, rows, scratch)
    amx.claim()
    for column in range(left, min(left + job.task_columns, job.columns), NR):
        for row in range(0, rows, GRID):
            height = min(GRID, rows - row)
            _sum_grids(job, top, row, height, column, scratch)
            write_rows(job, scratch, top + row, height, column, scratch + (_HASHES + row))
    amx.release()


def linear(x: Buffer, weight: Packed, bias: Buffer | None, out: Buffer, epilogue: Epilogue) -> None:
    """It leaves the work to `int8` if the groups do not fill k."""
    (rows, columns), k = out.shape, x.shape[1]
    if k % GROUP or not rows:
        return int8.linear(x, weight, bias, out, epilogue)
    blocks = plan_blocks(rows, columns, k, False, False, THREADS.size, _MOST_ROWS, GRID)
    job, tasks = int8_job(x, weight, bias, out, epilogue, GROUP, (blocks.rows, blocks.columns))
    gemm_amx_int8(job, tasks, _SCALES + blocks.rows * (2 * job.groups + k // 4))
