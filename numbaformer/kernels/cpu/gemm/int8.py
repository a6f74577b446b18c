"""The linear layer in int8, for inference.

Each output's weights share one scale. Activations get a scale for every `GROUP` values, so that an outlier
coarsens only its neighbours. A group's products are summed as integers, and the groups as float32.

With no dot product, it is quickest to sum a group in 16 bits, as two strands: its even and its odd pairs. The
scales therefore keep the length of every strand within 179, or 181 after rounding. By the Cauchy-Schwarz
inequality, a strand's dot product is then at most 181² = 32,761, and fits.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.epilogue import EpilogueJob, epilogue_job, finish, hash_rows
from numbaformer.kernels.cpu.gemm.gemv import (
    STREAMED,
    SUMS,
    fetch_ahead,
    panels_at,
    stream_width,
    task_columns,
)
from numbaformer.kernels.cpu.gemm.microkernel import UNROLL
from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.gemm.standardised import inputs_for
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.simd.blocks import clear, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int4 import times_factors
from numbaformer.kernels.cpu.simd.int8 import (
    LEAST_STEP,
    OFFSET,
    QUADS,
    ROUNDER,
    VALUES,
    accumulate_quads,
    as_quads,
    largest_pairs,
    largest_strands,
    starting_at,
    strand_sums,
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
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType, full, maximum, multiply_add
from numbaformer.kernels.protocol import INT8_GROUP as GROUP
from numbaformer.kernels.protocol import INT8_LENGTH, INT8_LEVELS, Buffer, Epilogue

HEIGHT = MR // 2  # the integer sums and the float32 sums each take half of the registers
TILE = TileType(HEIGHT, NR)
GROUP_WORDS = QUADS * NR  # of a group in a panel
SCALE, START, _RECORD = QUADS, QUADS + 1, QUADS + 2  # a group in scratch memory: its quads, then these

_TOGETHER = 4  # groups whose scales are found at once
_GROUPS = TileType(1, _TOGETHER * GROUP)
MOST_ROWS = 96  # of a task: their groups stay in L2 while the panels pass by
KC_GROUPS = 6144 // GROUP_WORDS  # groups of a panel that stay in L1 while the rows pass by
_TASK_WORK = 1 << 20
# Scratch memory, in order: sums, the rows' dropout hashes, and `[rows / HEIGHT, groups, HEIGHT]` records.
_HASHES = max(MR * SUMS, MOST_ROWS * NR)
_RECORDS = _HASHES + MOST_ROWS + LINE


class Int8Job(NamedTuple):
    x: Floats
    panels: Integers  # [columns / NR, groups · GROUP / 4, NR]
    scales: Floats  # [columns / NR, NR]
    bias: Floats
    offsets: Floats  # [rows], if the weight is standardised
    out: Floats
    rows: int
    columns: int
    k: int
    groups: int
    task_rows: int
    task_columns: int
    across: int
    plain: bool  # whether the epilogue is at most a residual
    epilogue: EpilogueJob


@inline
def record_of(job: Int8Job, scratch: Floats, row: int, group: int) -> Floats:
    return scratch + (_RECORDS + ((row // HEIGHT * job.groups + group) * HEIGHT + row % HEIGHT) * _RECORD)


@subroutine
def quantise_rows(job: Int8Job, top: int, rows: int, height: int, scratch: Floats) -> None:
    """Hash and quantise some rows. Up to a multiple of `height`, the last is repeated."""
    hash_rows(job.epilogue.dropout, top, rows, 0, as_bits(scratch + _HASHES))
    for row in range(round_up(rows, height)):
        x = job.x + (top + min(row, rows - 1)) * job.k
        records = record_of(job, scratch, row, 0)
        for first in range(0, job.groups, _TOGETHER):  # in a loop of their own, their long waits overlap
            values = load_part(x + first * GROUP, _GROUPS, job.k - first * GROUP)
            steps = maximum(largest_pairs(abs(values)) * (1 / INT8_LEVELS), LEAST_STEP)
            store(scratch, maximum(math.sqrt(largest_strands(values * values)) * (1 / INT8_LENGTH), steps))
            for i in range(min(_TOGETHER, job.groups - first)):
                records[(first + i) * HEIGHT * _RECORD + SCALE] = scratch[i]
        for group in range(job.groups):
            record = records + group * HEIGHT * _RECORD
            prefetch(x + (job.k + group * GROUP), VALUES)
            values = load_part(x + group * GROUP, VALUES, job.k - group * GROUP)
            rounded = values * (np.float32(1) / record[SCALE]) + ROUNDER
            store(as_integers(record), as_quads(rounded))
            even, odd = strand_sums(rounded - ROUNDER)
            if math.isnan(even + odd):
                record[SCALE], even, odd = even + odd, np.float32(0), np.float32(0)
            as_integers(record)[START] = starting_at(int(even) * -OFFSET, int(odd) * -OFFSET)


@inline
def scaled(job: Int8Job, sums: Tile, column: int) -> Tile:
    bias = load_part(job.bias + column, ROW, job.columns - column) if job.bias else full(0.0, ROW)
    return multiply_add(sums, load(job.scales + column, ROW), bias)


@inline
def _write_row(job: Int8Job, sums: Floats, row: int, column: int, row_hash: int) -> None:
    at, count = row * job.columns + column, job.columns - column
    z = scaled(job, load(sums, ROW), column)
    if job.offsets:
        z += job.offsets[row]
    store_part(job.out + at, finish(job.epilogue, z, at, column, count, row_hash), count)


@subroutine
def write_rows(job: Int8Job, sums: Floats, row: int, rows: int, column: int, hashes: Floats) -> None:
    for i in range(rows):
        _write_row(job, sums + i * NR, row + i, column, as_bits(hashes)[i])


@inline
def _step(sums: Tile, p: int, quads: Integers, panel: Integers) -> Tile:
    return accumulate_quads(load_column(quads + p, TILE, _RECORD), load(panel + p * NR, ROW), sums)


@inline
def _four_steps(sums: Tile, quads: Integers, panel: Integers) -> Tile:
    sums = _step(_step(sums, 0, quads, panel), 1, quads, panel)
    return _step(_step(sums, 2, quads, panel), 3, quads, panel)


@inline
def prefetch_output(job: Int8Job, at: int) -> None:
    prefetch(job.out + (at + NR * job.plain), ROW)
    if job.epilogue.residual:
        prefetch(job.epilogue.residual + at, ROW)


class Block(NamedTuple):
    """One KC block of a panel, in int8."""

    column: int
    first: int  # group
    groups: int
    quads: Integers
    coming: Integers  # the next block's weights, which are fetched meanwhile
    pace: int  # words that a group takes there


@inline
def _add_groups(
    job: Int8Job, sums: Tile, record: Floats, block: Block, factors: Floats, line: int, at: int
) -> Tile:
    """If the results are about to be written, `at` is their offset, and else it is negative."""
    panel, coming = block.quads, block.coming + line
    for i in range(block.groups):
        if (i < HEIGHT) & (at >= 0):  # a row at a time, or the burst would stall
            prefetch_output(job, at + i * job.columns)
        prefetch(coming, CACHE_LINE)
        quads = as_integers(record)
        products = _four_steps(load_column(quads + START, TILE, _RECORD), quads, panel)
        products = _four_steps(products, quads + UNROLL, panel + UNROLL * NR)
        if factors is None:
            totals = widened(products)
        else:
            totals = times_factors(products, load(factors + i * NR, ROW))
        sums = multiply_add(totals, load_column(record + SCALE, TILE, _RECORD), sums)
        record, panel, coming = record + HEIGHT * _RECORD, panel + GROUP_WORDS, coming + block.pace
    return sums


@inline
def multiply_block(job: Int8Job, top: int, rows: int, block: Block, factors: Floats, scratch: Floats) -> None:
    """Add the task's rows times a block. If there are `factors`, each group's products get a row of them."""
    column, last, residual = block.column, block.first + block.groups == job.groups, job.epilogue.residual
    direct = rows - rows % HEIGHT if job.plain and column + NR <= job.columns else 0
    for tile, row in enumerate(range(0, rows, HEIGHT)):
        at, kept = (top + row) * job.columns + column, scratch + row * NR
        sums = load(kept, TILE, NR) if block.first else full(0.0, TILE)
        record = scratch + (_RECORDS + (tile * job.groups + block.first) * HEIGHT * _RECORD)
        line = tile * LINE % GROUP_WORDS  # each tile fetches one from each group of the next block
        sums = _add_groups(job, sums, record, block, factors, line, at if last else -1)
        if last and row < direct:
            z = scaled(job, sums, column)
            if residual:
                z = z + load(residual + at, TILE, job.columns)
            store(job.out + at, z, job.columns)
        else:
            store(kept, sums, NR)
    if last:
        hashes = scratch + (_HASHES + direct)
        write_rows(job, scratch + direct * NR, top + direct, rows - direct, column, hashes)


@Kernel
def gemm_int8(job: Int8Job, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    rows = min(job.task_rows, job.rows - top)
    quantise_rows(job, top, rows, HEIGHT, scratch)
    for column in range(left, min(left + job.task_columns, job.columns), NR):
        for first in range(0, job.groups, KC_GROUPS):
            groups = min(KC_GROUPS, job.groups - first)
            quads = job.panels + (column * job.groups * QUADS + first * GROUP_WORDS)
            block = Block(column, first, groups, quads, quads + groups * GROUP_WORDS, GROUP_WORDS)
            multiply_block(job, top, rows, block, None, scratch)


@inline
def write_streams(job: Int8Job, column: int, end: int, width: int, scratch: Floats) -> None:
    for row in range(job.rows):
        for i, own in enumerate(range(column, end, width)):
            _write_row(job, scratch + (row * SUMS + i * NR), row, own, as_bits(scratch)[_HASHES + row])


@Kernel
def gemv_int8(job: Int8Job, task: int, scratch: Floats) -> None:
    """For a few rows, in the manner of `gemv`."""
    first = task * job.task_columns
    end = min(first + job.task_columns, job.columns)
    width, pace = stream_width(end - first), NR // job.rows
    quantise_rows(job, 0, job.rows, 1, scratch)
    for column in range(first, first + width, NR):
        at = panels_at(column, width, end, job.groups * QUADS)
        clear(scratch, SUMS, job.rows, SUMS)
        for group in range(job.groups):
            for row in range(job.rows):
                record, sums = record_of(job, scratch, row, group), scratch + row * SUMS
                products = load_column(as_integers(record) + START, STREAMED, 0)
                for p in range(QUADS):
                    weights = load(job.panels + (group * GROUP_WORDS + p * NR), STREAMED, at)
                    fetch_ahead(job.panels + (group * GROUP_WORDS + (row * QUADS + p) * pace), at)
                    products = accumulate_quads(
                        load_column(as_integers(record) + p, ROW, 0), weights, products
                    )
                store(sums, multiply_add(widened(products), record[SCALE], load(sums, STREAMED, NR)), NR)
        write_streams(job, column, end, width, scratch)


@lru_cache(maxsize=256)
def task_shape(rows: int, columns: int, k: int, threads: int, tile_rows: int) -> tuple[int, int]:
    """A task quantises its own rows, so the columns are shared out only where rows are few."""
    if rows < MR:
        return MR, task_columns(columns, ceil_div(k, 4), threads)
    threads, down = max(1, min(threads, rows * columns * k // _TASK_WORK)), ceil_div(rows, MOST_ROWS)
    if rows >= 8 * HEIGHT * threads:
        down = ceil_div(down, threads) * threads
    width = ceil_div(columns, 1 if down >= threads else threads)
    return ceil_div(ceil_div(rows, down), tile_rows) * tile_rows, ceil_div(width, NR) * NR


def int8_job(
    x: Buffer,
    weight: Packed,
    bias: Buffer | None,
    out: Buffer,
    epilogue: Epilogue,
    group: int,
    shape: tuple[int, int],
) -> tuple[Int8Job, int]:
    """The job, for groups of this length, and its count of tasks."""
    (rows, columns), k = out.shape, x.shape[1]
    height, width = shape
    across = ceil_div(columns, width)
    sizes = rows, columns, k, ceil_div(k, group), height, width, across
    x, offsets = inputs_for(weight, x)
    plain = epilogue.is_plain and offsets is None
    job = Int8Job(x, *weight, bias, offsets, out, *sizes, plain, epilogue_job(epilogue))
    return job, ceil_div(rows, height) * across


@inline
def scratch_end(job: Int8Job) -> int:
    return round_up(_RECORDS + job.task_rows * job.groups * _RECORD, LINE)


def launch(
    kernels: tuple[Kernel[Int8Job], Kernel[Int8Job]],
    spare: int,
    x: Buffer,
    weight: Packed,
    bias: Buffer | None,
    out: Buffer,
    epilogue: Epilogue,
) -> None:
    """A GEMV or a GEMM, with `spare` words of scratch memory after `scratch_end`."""
    rows, columns = out.shape
    shape = task_shape(rows, columns, x.shape[1], THREADS.size, HEIGHT)
    job, tasks = int8_job(x, weight, bias, out, epilogue, GROUP, shape)
    kernels[rows >= MR](job, tasks, _RECORDS + job.task_rows * job.groups * _RECORD + LINE + spare)


linear = partial(launch, (gemv_int8, gemm_int8), 0)
