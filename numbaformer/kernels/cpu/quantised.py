"""The linear layer in int8, for inference.

Each output's weights share one scale. Activations get a scale for every `GROUP` values, so that an outlier
coarsens only its neighbours. A group's products are summed as integers, and the groups as float32.

Without VNNI, it is quickest to sum a group in 16 bits, as two strands: its even pairs and its odd pairs. The
scales therefore keep the length of every strand within 179, or 181 after rounding. By the Cauchy-Schwarz
inequality, a strand's dot product is then at most 181² = 32,761, and fits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.epilogue import EpilogueJob, epilogue_job, finish, hash_rows
from numbaformer.kernels.cpu.int8 import (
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
    totals,
)
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import TEAM, Kernel, pieces
from numbaformer.kernels.cpu.moves import clear, round_up
from numbaformer.kernels.cpu.pointer import (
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
from numbaformer.kernels.cpu.quantised_panels import quantised_panels
from numbaformer.kernels.cpu.steps import TURN
from numbaformer.kernels.cpu.streams import (
    STREAMED,
    SUMS,
    fetch_ahead,
    panels_at,
    stream_width,
    task_columns,
)
from numbaformer.kernels.cpu.target import COLUMNS, ROWS
from numbaformer.kernels.cpu.tile import (
    ROW,
    Tile,
    TileType,
    full,
    maximum,
    multiply_add,
)
from numbaformer.kernels.protocol import INT8_GROUP as GROUP
from numbaformer.kernels.protocol import INT8_LENGTH, INT8_LEVELS, Buffer, Epilogue, Weight

HEIGHT = ROWS // 2  # the integer sums and the float32 sums each take half of the registers
BLOCK = TileType(HEIGHT, COLUMNS)
_WORDS = QUADS * COLUMNS  # of a group in a panel
_SCALE, _START, _RECORD = QUADS, QUADS + 1, QUADS + 2  # a group in scratch memory: its quads, then these

_TOGETHER = 4  # groups whose scales are found at once
_GROUPS = TileType(1, _TOGETHER * GROUP)
_MOST_ROWS = 96  # of a task: their groups stay in L2 while the panels pass by
_STRETCH = 6144 // _WORDS  # groups of a panel that stay in L1 while the rows pass by
_TASK_WORK = 1 << 20
# Scratch memory, in order: sums, the rows' dropout hashes, and `[rows / HEIGHT, groups, HEIGHT]` records.
_HASHES = max(ROWS * SUMS, _MOST_ROWS * COLUMNS)
_RECORDS = _HASHES + _MOST_ROWS + LINE


class QuantisedJob(NamedTuple):
    x: Floats
    panels: Integers  # [columns / COLUMNS, groups · GROUP / 4, COLUMNS]
    scales: Floats  # [columns / COLUMNS, COLUMNS]
    bias: Floats
    out: Floats
    rows: int
    columns: int
    depth: int
    groups: int
    task_rows: int
    task_columns: int
    across: int
    plain: bool  # whether the epilogue is at most a residual
    epilogue: EpilogueJob


@inline
def _record(job: QuantisedJob, scratch: Floats, row: int, group: int) -> Floats:
    return scratch + (_RECORDS + ((row // HEIGHT * job.groups + group) * HEIGHT + row % HEIGHT) * _RECORD)


@subroutine
def _prepare(job: QuantisedJob, top: int, rows: int, height: int, scratch: Floats) -> None:
    """Hash and quantise some rows. Up to a multiple of `height`, the last is repeated."""
    hash_rows(job.epilogue.dropout, top, rows, 0, as_bits(scratch + _HASHES))
    for row in range(round_up(rows, height)):
        x = job.x + (top + min(row, rows - 1)) * job.depth
        records = _record(job, scratch, row, 0)
        for first in range(0, job.groups, _TOGETHER):  # in a loop of their own, their long waits overlap
            values = load_part(x + first * GROUP, _GROUPS, job.depth - first * GROUP)
            steps = maximum(largest_pairs(abs(values)) * (1 / INT8_LEVELS), LEAST_STEP)
            store(scratch, maximum(math.sqrt(largest_strands(values * values)) * (1 / INT8_LENGTH), steps))
            for i in range(min(_TOGETHER, job.groups - first)):
                records[(first + i) * HEIGHT * _RECORD + _SCALE] = scratch[i]
        for group in range(job.groups):
            record = records + group * HEIGHT * _RECORD
            prefetch(x + (job.depth + group * GROUP), VALUES)
            values = load_part(x + group * GROUP, VALUES, job.depth - group * GROUP)
            rounded = values * (np.float32(1) / record[_SCALE]) + ROUNDER
            store(as_integers(record), as_quads(rounded))
            even, odd = strand_sums(rounded - ROUNDER)
            if math.isnan(even + odd):
                record[_SCALE], even, odd = even + odd, np.float32(0), np.float32(0)
            as_integers(record)[_START] = starting_at(int(even) * -OFFSET, int(odd) * -OFFSET)


@inline
def _scaled(job: QuantisedJob, sums: Tile, column: int) -> Tile:
    bias = load_part(job.bias + column, ROW, job.columns - column) if job.bias else full(0.0, ROW)
    return multiply_add(sums, load(job.scales + column, ROW), bias)


@subroutine
def write_rows(job: QuantisedJob, sums: Floats, row: int, rows: int, column: int, hashes: Floats) -> None:
    count = job.columns - column
    for i in range(rows):
        at, z = (row + i) * job.columns + column, _scaled(job, load(sums + i * COLUMNS, ROW), column)
        store_part(job.out + at, finish(job.epilogue, z, at, column, count, as_bits(hashes)[i]), count)


@inline
def _step(sums: Tile, k: int, quads: Integers, panel: Integers) -> Tile:
    return accumulate_quads(load_column(quads + k, BLOCK, _RECORD), load(panel + k * COLUMNS, ROW), sums)


@inline
def _turn(sums: Tile, quads: Integers, panel: Integers) -> Tile:
    sums = _step(_step(sums, 0, quads, panel), 1, quads, panel)
    return _step(_step(sums, 2, quads, panel), 3, quads, panel)


@inline
def prefetch_results(job: QuantisedJob, at: int) -> None:
    prefetch(job.out + (at + COLUMNS * job.plain), ROW)
    if job.epilogue.residual:
        prefetch(job.epilogue.residual + at, ROW)


@inline
def _add_groups(
    job: QuantisedJob, sums: Tile, groups: int, record: Floats, panel: Integers, coming: int, at: int
) -> Tile:
    """If the results are about to be written, `at` is their offset, and else it is negative."""
    for i in range(groups):
        if (i < HEIGHT) & (at >= 0):  # a row at a time, or the burst would stall
            prefetch_results(job, at + i * job.columns)
        prefetch(panel + coming, CACHE_LINE)
        quads = as_integers(record)
        products = _turn(load_column(quads + _START, BLOCK, _RECORD), quads, panel)
        products = _turn(products, quads + TURN, panel + TURN * COLUMNS)
        sums = multiply_add(totals(products), load_column(record + _SCALE, BLOCK, _RECORD), sums)
        record, panel = record + HEIGHT * _RECORD, panel + _WORDS
    return sums


@Kernel
def multiply_quads(job: QuantisedJob, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    rows, residual = min(job.task_rows, job.rows - top), job.epilogue.residual
    _prepare(job, top, rows, HEIGHT, scratch)
    for column in range(left, min(left + job.task_columns, job.columns), COLUMNS):
        direct = rows - rows % HEIGHT if job.plain and column + COLUMNS <= job.columns else 0
        for first in range(0, job.groups, _STRETCH):
            groups = min(_STRETCH, job.groups - first)
            panel = job.panels + (column * job.groups * QUADS + first * _WORDS)
            last = first + groups == job.groups
            for tile, row in enumerate(range(0, rows, HEIGHT)):
                at, kept = (top + row) * job.columns + column, scratch + row * COLUMNS
                sums = load(kept, BLOCK, COLUMNS) if first else full(0.0, BLOCK)
                # Each tile fetches a line from each group of the next stretch.
                coming = groups * _WORDS + tile * LINE % _WORDS
                record = scratch + (_RECORDS + (tile * job.groups + first) * HEIGHT * _RECORD)
                sums = _add_groups(job, sums, groups, record, panel, coming, at if last else -1)
                if last and row < direct:
                    z = _scaled(job, sums, column)
                    if residual:
                        z = z + load(residual + at, BLOCK, job.columns)
                    store(job.out + at, z, job.columns)
                else:
                    store(kept, sums, COLUMNS)
        hashes = scratch + (_HASHES + direct)
        write_rows(job, scratch + direct * COLUMNS, top + direct, rows - direct, column, hashes)


@Kernel
def stream_quads(job: QuantisedJob, task: int, scratch: Floats) -> None:
    """For a few rows, in the manner of `streams`."""
    first = task * job.task_columns
    end = min(first + job.task_columns, job.columns)
    width, pace = stream_width(end - first), COLUMNS // job.rows
    _prepare(job, 0, job.rows, 1, scratch)
    for column in range(first, first + width, COLUMNS):
        at = panels_at(column, width, end, job.groups * QUADS)
        clear(scratch, SUMS, job.rows, SUMS)
        for group in range(job.groups):
            for row in range(job.rows):
                record, sums = _record(job, scratch, row, group), scratch + row * SUMS
                products = load_column(as_integers(record) + _START, STREAMED, 0)
                for k in range(QUADS):
                    weights = load(job.panels + (group * _WORDS + k * COLUMNS), STREAMED, at)
                    fetch_ahead(job.panels + (group * _WORDS + (row * QUADS + k) * pace), at)
                    products = accumulate_quads(
                        load_column(as_integers(record) + k, ROW, 0), weights, products
                    )
                store(
                    sums,
                    multiply_add(totals(products), record[_SCALE], load(sums, STREAMED, COLUMNS)),
                    COLUMNS,
                )
        for row in range(job.rows):
            for i, own in enumerate(range(column, end, width)):
                write_rows(job, scratch + (row * SUMS + i * COLUMNS), row, 1, own, scratch + (_HASHES + row))


@lru_cache(maxsize=256)
def _task_shape(rows: int, columns: int, depth: int, threads: int) -> tuple[int, int]:
    """A task quantises its own rows, so the columns are shared out only where rows are few."""
    if rows < ROWS:
        return ROWS, task_columns(columns, pieces(depth, 4), threads)
    threads, down = max(1, min(threads, rows * columns * depth // _TASK_WORK)), pieces(rows, _MOST_ROWS)
    if rows >= 8 * HEIGHT * threads:
        down = pieces(down, threads) * threads
    width = pieces(columns, 1 if down >= threads else threads)
    return pieces(pieces(rows, down), HEIGHT) * HEIGHT, pieces(width, COLUMNS) * COLUMNS


def quantised_job(
    x: Buffer,
    weight: Weight,
    bias: Weight | None,
    out: Buffer,
    epilogue: Epilogue,
    group: int,
    task_shape: tuple[int, int],
) -> tuple[QuantisedJob, int]:
    """The job, for groups of this length, and its count of tasks."""
    (rows, columns), depth, shift = out.shape, x.shape[1], None if bias is None else bias.data
    height, width = task_shape
    across = pieces(columns, width)
    sizes = rows, columns, depth, pieces(depth, group), height, width, across
    job = QuantisedJob(
        x, *quantised_panels(weight), shift, out, *sizes, epilogue.is_plain, epilogue_job(epilogue)
    )
    return job, pieces(rows, height) * across


def linear(x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
    """An `out` that is narrower than the weight gets its first outputs."""
    rows, columns = out.shape
    task_shape = _task_shape(rows, columns, x.shape[1], TEAM.size)
    job, tasks = quantised_job(x, weight, bias, out, epilogue, GROUP, task_shape)
    kernel = stream_quads if rows < ROWS else multiply_quads
    kernel(job, tasks, _RECORDS + job.task_rows * job.groups * _RECORD)
