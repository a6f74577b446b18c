"""The linear layer in int8, for inference.

Each output's weights share one scale. Activations get a scale for every `GROUP` values, so that an outlier
coarsens only its neighbours. A group's products are summed as integers, and the groups as float32.
Before VNNI, a pair of products is summed in 16 bits. So that it cannot saturate, a scale keeps within ±127
not only each activation but the sum of each pair.
"""

from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.epilogue import EpilogueJob, epilogue_job, finish, hash_rows
from numbaformer.kernels.cpu.int8 import accumulate_quads, as_floats, as_quads, partners
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import TEAM, Kernel, pieces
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
from numbaformer.kernels.cpu.target import COLUMNS, ROWS, STREAMS
from numbaformer.kernels.cpu.tile import (
    ROW,
    Tile,
    TileType,
    full,
    lane_maximum,
    lane_sum,
    maximum,
    multiply_add,
)
from numbaformer.kernels.protocol import INT8_GROUP as GROUP
from numbaformer.kernels.protocol import INT8_LEVELS, Buffer, Epilogue, Weight

HEIGHT = ROWS // 2  # the integer sums and the float32 sums each take half of the registers
BLOCK, VALUES = TileType(HEIGHT, COLUMNS), TileType(1, GROUP)
_QUADS = GROUP // 4
_SCALE, _START, _RECORD = _QUADS, _QUADS + 1, _QUADS + 2  # a group in scratch memory: its quads, then these

_OFFSET = 128  # the instruction wants the weights unsigned, so the sums start by taking this back out
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_MOST_ROWS = 96  # of a task: their groups stay in L2 while the panels pass by
_TASK_WORK = 1 << 20


class QuantisedJob(NamedTuple):
    x: Floats
    panels: Integers  # [columns / COLUMNS, groups · GROUP / 4, COLUMNS]
    scales: Floats  # [columns]
    bias: Floats
    out: Floats
    rows: int
    columns: int
    depth: int
    groups: int
    task_rows: int
    task_columns: int
    across: int
    epilogue: EpilogueJob


@subroutine
def _quantise(job: QuantisedJob, top: int, rows: int, records: Floats) -> None:
    """Records are `[rows / HEIGHT, groups, HEIGHT, _RECORD]`. Rows past the end repeat the last."""
    for row in range((rows + HEIGHT - 1) // HEIGHT * HEIGHT):
        x = job.x + (top + min(row, rows - 1)) * job.depth
        record = records + (row // HEIGHT * job.groups * HEIGHT + row % HEIGHT) * _RECORD
        for start in range(0, job.depth, GROUP):
            values = load_part(x + start, VALUES, job.depth - start)
            reach = maximum(abs(values + partners(values)), abs(values))
            peak = max(lane_maximum(reach), np.float32(1e-30))
            rounded = values * (np.float32(INT8_LEVELS) / peak) + _ROUNDER
            store(as_integers(record), as_quads(rounded))
            total = lane_sum(rounded - _ROUNDER)
            record[_SCALE] = peak * np.float32(1 / INT8_LEVELS) if total == total else total  # NaN stays NaN
            as_integers(record)[_START] = np.int32(total if total == total else 0) * -_OFFSET
            record += HEIGHT * _RECORD


@subroutine
def _write(job: QuantisedJob, sums: Floats, row: int, rows: int, column: int, hashes: Floats) -> None:
    count = job.columns - column
    scales = load_part(job.scales + column, ROW, count)
    bias = load_part(job.bias + column, ROW, count) if job.bias else full(0.0, ROW)
    for i in range(rows):
        at, z = (row + i) * job.columns + column, load(sums + i * COLUMNS, ROW) * scales + bias
        store_part(job.out + at, finish(job.epilogue, z, at, column, count, as_bits(hashes)[i]), count)


@inline
def _product(
    shape: TileType, groups: int, record: Floats, panel: Integers, coming: tuple[Integers, TileType, int]
) -> Tile:
    """Some rows by a panel. Each step also fetches a part of the next one, from several streams in turn."""
    sums, (ahead, part, streams) = full(0.0, shape), coming
    for _ in range(groups):
        quads = as_integers(record)
        products = load_column(quads + _START, shape, _RECORD)
        for k in range(_QUADS):
            weights = load(panel + k * COLUMNS, ROW)
            products = accumulate_quads(load_column(quads + k, shape, _RECORD), weights, products)
            prefetch(ahead + (k % streams * groups * (_QUADS // streams) + k // streams) * COLUMNS, part)
        sums = multiply_add(as_floats(products), load_column(record + _SCALE, shape, _RECORD), sums)
        record, panel = record + HEIGHT * _RECORD, panel + _QUADS * COLUMNS
        ahead += _QUADS // streams * COLUMNS
    return sums


@Kernel
def multiply_quads(job: QuantisedJob, task: int, scratch: Floats) -> None:
    top, left, groups = task // job.across * job.task_rows, task % job.across * job.task_columns, job.groups
    rows, hashes = min(job.task_rows, job.rows - top), scratch + HEIGHT * COLUMNS
    records, size = hashes + (_MOST_ROWS + LINE), groups * _QUADS * COLUMNS
    hash_rows(job.epilogue.dropout, top, rows, 0, as_bits(hashes))
    _quantise(job, top, rows, records)
    for column in range(left, min(left + job.task_columns, job.columns), COLUMNS):
        panel = job.panels + column * groups * _QUADS
        for row in range(0, rows, HEIGHT):
            record = records + row * groups * _RECORD
            if rows == 1:  # memory is the limit
                store(scratch, _product(ROW, groups, record, panel, (panel + size, ROW, STREAMS)))
            else:  # each tile fetches a column of lines
                coming = panel + (size + row // HEIGHT * LINE % COLUMNS), CACHE_LINE, 1
                store(scratch, _product(BLOCK, groups, record, panel, coming), COLUMNS)
            _write(job, scratch, top + row, min(HEIGHT, rows - row), column, hashes + row)


def _packed(weight: Weight) -> tuple[Buffer, Buffer]:
    """The weight's panels and scales, kept until it changes."""
    version, panels, scales = weight.forms.get("cpu int8", (None, None, None))
    if version != weight.version:
        outputs, inputs = weight.data.shape
        count, words = pieces(outputs, COLUMNS), pieces(inputs, GROUP) * _QUADS
        panels = aligned_zeros(count * words * COLUMNS).view(np.uint8).reshape(count, words, COLUMNS, 4)
        scales = np.maximum(weight.data.max(1), -weight.data.min(1)).clip(1e-30) / np.float32(INT8_LEVELS)
        for index, panel in enumerate(panels):
            own = slice(index * COLUMNS, (index + 1) * COLUMNS)
            levels = np.full((len(scales[own]), 4 * words), _OFFSET, np.uint8)
            levels[:, :inputs] = np.rint(weight.data[own] / scales[own, None]) + _OFFSET
            panel.view(np.int32)[:, : len(levels), 0] = levels.view(np.int32).T
        weight.forms["cpu int8"] = weight.version, panels, scales
    return panels, scales


def linear(x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
    (rows, columns), depth = out.shape, x.shape[1]
    if not rows:
        return
    threads = max(1, min(TEAM.size, max(rows, 8) * columns * depth // _TASK_WORK))
    # A task quantises its own rows, so the columns are shared out only where rows are few.
    down = (
        pieces(pieces(rows, _MOST_ROWS), threads) * threads
        if rows >= 8 * HEIGHT * threads
        else pieces(rows, _MOST_ROWS)
    )
    height = pieces(pieces(rows, down), HEIGHT) * HEIGHT
    width = pieces(pieces(columns, 1 if down >= threads else threads), COLUMNS) * COLUMNS
    groups, across, shift = pieces(depth, GROUP), pieces(columns, width), None if bias is None else bias.data
    job = QuantisedJob(
        x,
        *_packed(weight),
        shift,
        out,
        rows,
        columns,
        depth,
        groups,
        height,
        width,
        across,
        epilogue_job(epilogue),
    )
    multiply_quads(
        job, pieces(rows, height) * across, HEIGHT * COLUMNS + _MOST_ROWS + LINE + height * groups * _RECORD
    )
