"""Quantising a float32 matrix into GEMM's operands: down its columns, along its rows, or both in one pass.

The work goes a square block at a time. A group lies down a column of the block, so that sixteen groups are
quantised side by side, in the lanes of a tile. For groups along the rows, the block is transposed first.

Rounding to the nearest level would turn every small value beside a large one into 0, step after step.
Gradients are therefore rounded stochastically: up or down, with the odds that make the mean exact. The
draw is a hash of the value's own bits, so a run repeats with no seed and no count of steps.
"""

import math
from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.b_operand import ROWS, B, b_at
from numbaformer.kernels.cpu.mixed.operand import B_WIDTH, QUADS, SCALE, START, Operand, record_at
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.simd.bfloat16 import widened as half_of
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import (
    LEAST_STEP,
    OFFSET,
    ROUNDER,
    accumulate_quads,
    as_floats,
    bits_of,
    starting_at,
)
from numbaformer.kernels.cpu.simd.pointer import (
    LINE,
    Floats,
    as_integers,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import SQUARE, Tile, TileType, full, maximum, multiply_add, transposed
from numbaformer.kernels.projections import MIXED_GROUP as GROUP
from numbaformer.kernels.projections import PAIR_LEVELS, STRAND_LEVELS
from numbaformer.kernels.protocol import Buffer

_LANES, _GROUP_ROW = TileType(1, LINE), TileType(1, GROUP)
# In scratch memory a block is `[GROUP, LINE]` strips. A spare line sets them apart in the cache's sets.
_STRIPS, _STRIP = GROUP // LINE, (GROUP + 1) * LINE
_BLOCK_ROW = TileType(_STRIPS, LINE)
_GOLDEN = 0x9E3779B9 - (1 << 32)  # multiplying by it carries a word's low bits into all of its high ones
_ROUNDER_BITS = 0x4B400000 + 0x40000000  # what ROUNDER leaves in a word that sums four shifted levels
_SIGN_BITS = 0x80808080 - (1 << 32)
_TASK_SIZE = 1 << 15  # values


class QuantiseJob(NamedTuple):
    source: B  # [rows, columns], plain or as a frozen weight's panels
    rows: int
    down: Operand  # its groups run down the columns, which are its lanes
    along: Operand  # its groups run along the rows
    sums: Floats  # [down's groups, columns]: each group's exact sum, if that is wanted
    task_rows: int
    task_columns: int
    across: int


@inline
def _steps(strip: Floats) -> Tile:
    """The finest step for each of a strip's groups. It is NaN if a value is not finite."""
    pairs = even = odd = full(0.0, _LANES)
    for p in range(0, GROUP * LINE, 4 * LINE):
        a, b = load(strip + p, _LANES), load(strip + (p + LINE), _LANES)
        c, d = load(strip + (p + 2 * LINE), _LANES), load(strip + (p + 3 * LINE), _LANES)
        pairs = maximum(maximum(abs(a) + abs(b), abs(c) + abs(d)), pairs)
        even += multiply_add(a, a, b * b)
        odd += multiply_add(c, c, d * d)
    step = maximum(pairs * (1 / PAIR_LEVELS), math.sqrt(maximum(even, odd)) * (1 / STRAND_LEVELS))
    return maximum(step, LEAST_STEP) + (even + odd) * 0.0


@inline
def _level(values: Floats, inverse: Tile, is_stochastic: bool) -> Tile:
    """Words whose lowest byte is a level plus the offset."""
    row = load(values, _LANES)
    if is_stochastic:
        draw = as_floats(bits_of(row) * _GOLDEN) * 2.0**-32  # from -1/2 to 1/2
        return bits_of(multiply_add(row, inverse, draw) + (ROUNDER + OFFSET))
    return bits_of(multiply_add(row, inverse, ROUNDER + OFFSET))


@inline
def _quad(values: Floats, inverse: Tile, is_stochastic: bool) -> Tile:
    """Four rows' levels, a byte each."""
    quad = _level(values, inverse, is_stochastic) - _ROUNDER_BITS
    quad += _level(values + LINE, inverse, is_stochastic) << 8
    quad += _level(values + 2 * LINE, inverse, is_stochastic) << 16
    return quad + (_level(values + 3 * LINE, inverse, is_stochastic) << 24)


@subroutine
def _quantise_strip(strip: Floats, operand: Operand, lane: int, group: int) -> None:
    record, width, step = record_at(operand, lane, group), operand.width, _steps(strip)
    words, inverse, flip = as_integers(record), 1.0 / step, _SIGN_BITS if operand.is_signed else 0
    store(record + SCALE * width, step)
    if operand.is_stochastic:
        for p in range(QUADS):
            store(words + p * width, _quad(strip + 4 * LINE * p, inverse, True) ^ flip)
    else:
        for p in range(QUADS):
            store(words + p * width, _quad(strip + 4 * LINE * p, inverse, False) ^ flip)
    if operand.is_signed:
        # The complement of a level q is -q - 1. So this sums to -OFFSET times the levels.
        zeros = bits_of(full(0.0, _LANES))
        start = zeros + starting_at(OFFSET * GROUP // 2, OFFSET * GROUP // 2)
        for p in range(QUADS):
            start = accumulate_quads(load(words + p * width, _LANES) ^ -1, zeros + _SIGN_BITS, start)
        store(words + START * width, start)


@inline
def _read_rows(source: B, row: int, rows: int, column: int, block: Floats) -> None:
    for i in range(rows):
        values = b_at(source, column, row + i)
        prefetch(values + GROUP, _BLOCK_ROW, LINE)
        if column + GROUP <= source.columns:
            store(block + i * LINE, load(values, _BLOCK_ROW, LINE), _STRIP)
        else:
            for strip in range(_STRIPS):
                part = load_part(values + strip * LINE, _LANES, source.columns - column - strip * LINE)
                store(block + (strip * _STRIP + i * LINE), part)


@inline
def _read_panels(source: B, row: int, rows: int, column: int, block: Floats) -> None:
    for first in range(column, column + GROUP, LINE):
        values, target = b_at(source, first, row), block + (first - column) // LINE * _STRIP
        for i in range(0, rows, source.per_word):
            words = load_part(values, _LANES, source.columns - first)
            prefetch(values + GROUP * B_WIDTH, _LANES)
            if source.per_word == 1:
                store(target + i * LINE, words)
            else:
                store(target + i * LINE, half_of(words, 0))
                store(target + (i + 1) * LINE, half_of(words, 1))
            values += B_WIDTH


@subroutine
def _read_block(job: QuantiseJob, row: int, column: int, block: Floats) -> None:
    """Copy a block of the source, with zeros where it overhangs."""
    rows = min(GROUP, job.rows - row)
    if job.source.layout == ROWS:
        _read_rows(job.source, row, rows, column, block)
    else:
        _read_panels(job.source, row, rows, column, block)
    for i in range(rows, GROUP):
        store(block + i * LINE, full(0.0, _BLOCK_ROW), _STRIP)


@inline
def _sum_block(job: QuantiseJob, block: Floats, group: int, column: int, spare: Floats) -> None:
    sums, columns = full(0.0, _BLOCK_ROW), job.source.columns
    for i in range(GROUP):
        sums += load(block + i * LINE, _BLOCK_ROW, _STRIP)
    store(spare, sums, LINE)
    store_part(job.sums + (group * columns + column), load(spare, _GROUP_ROW), columns - column)


@inline
def _transpose_rows(rows: Floats, strip: Floats) -> None:
    """Make a strip of `LINE` of a block's rows."""
    for i in range(0, LINE, LANES):
        for j in range(0, GROUP, LANES):
            square = load(rows + (j // LINE * _STRIP + i * LINE + j % LINE), SQUARE, LINE)
            store(strip + (j * LINE + i), transposed(square), LINE)


@Kernel
def quantise_blocks(job: QuantiseJob, task: int, scratch: Floats) -> None:
    block, spare = scratch, scratch + _STRIPS * _STRIP
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    for row in range(top, min(top + job.task_rows, job.rows), GROUP):
        for column in range(left, min(left + job.task_columns, job.source.columns), GROUP):
            _read_block(job, row, column, block)
            if job.sums:
                _sum_block(job, block, row // GROUP, column, spare)
            for i in range(0, min(GROUP, job.down.lanes - column), LINE):
                _quantise_strip(block + i // LINE * _STRIP, job.down, column + i, row // GROUP)
            for i in range(0, min(GROUP, job.along.lanes - row), LINE):
                _transpose_rows(block + i * LINE, spare)
                _quantise_strip(spare, job.along, row + i, column // GROUP)


def quantise(source: B, rows: int, down: Operand, along: Operand, sums: Buffer | None = None) -> None:
    """Fill the operands that are wanted. A task takes values that lie together in the source."""
    widest = _TASK_SIZE // GROUP if source.layout == ROWS else GROUP
    across = ceil_div(source.columns, widest)
    task_columns = ceil_div(source.columns, across * GROUP) * GROUP
    task_rows = _TASK_SIZE // (task_columns * GROUP) * GROUP
    across = ceil_div(source.columns, task_columns)
    job = QuantiseJob(source, rows, down, along, sums, task_rows, task_columns, across)
    quantise_blocks(job, ceil_div(rows, task_rows) * across, (_STRIPS + 1) * _STRIP)
