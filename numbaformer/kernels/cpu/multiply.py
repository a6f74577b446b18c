"""The matrix multiply: out = epilogue(left · right + bias), for the linear layer and both its gradients.

A task owns a block of the output. For each stretch of the depth, it sweeps its rows of `left`, which stay
in L2, past one panel of `right` after another. A panel is `[depth, COLUMNS]` and contiguous. An element's
terms are added in an order that the depth alone fixes, so the blocks may follow the thread count.
"""

from functools import lru_cache
from typing import NamedTuple

from numbaformer.kernels.cpu.epilogue import EpilogueJob, epilogue_job, finish, hash_rows
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import TEAM, Kernel, pieces
from numbaformer.kernels.cpu.moves import clear
from numbaformer.kernels.cpu.panels import panels_of
from numbaformer.kernels.cpu.pointer import (
    LINE,
    Bits,
    Floats,
    as_bits,
    load,
    load_column,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.target import COLUMNS, ROWS, TUNING
from numbaformer.kernels.cpu.tile import ROW, Tile, TileType, full, multiply_add
from numbaformer.kernels.protocol import IDENTITY, Buffer, Epilogue, Weight

BLOCK = TileType(ROWS, COLUMNS)
PAIR = TileType(2, COLUMNS)  # for the last rows, and for decoding
CACHE_LINE = TileType(1, LINE)

# A transposed `left` is copied into strips `[depth, LINE]`, whose lines each feed whole tiles.
STRIP_ROWS = LINE // ROWS * ROWS
STRIP_SIZE = (TUNING.block_depth + 1) * LINE  # the odd line spreads the strips over the cache's sets

# Scratch memory, in order: a tile, a word for each row of the block, a panel, the strips.
_ROW_WORDS = ROWS * COLUMNS
_PANEL = _ROW_WORDS + (pieces(TUNING.block_rows, COLUMNS) + 1) * COLUMNS
_STRIPS = _PANEL + TUNING.block_depth * COLUMNS
_SCRATCH = _STRIPS + pieces(TUNING.block_rows, STRIP_ROWS) * STRIP_SIZE

_TASK_WORK = 1 << 19  # multiply-adds that are worth waking a thread for


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    across: int  # blocks side by side
    tasks: int


class MultiplyJob(NamedTuple):
    left: Floats  # [rows, depth], or [depth, rows] if transposed
    transposed: bool
    right: Floats  # [depth, columns], or its panels if packed
    packed: bool
    out: Floats  # [rows, columns]
    bias: Floats
    addend: Floats  # like `out`, and perhaps `out` itself; joins the sums before the epilogue
    left_sums: Floats  # [rows]: if transposed, the sums of `left` over the depth are added to it
    rows: int
    columns: int
    depth: int
    blocks: Blocks
    has_epilogue: bool
    epilogue: EpilogueJob


@inline
def _accumulate(
    shape: TileType,
    start: Tile,
    depth: int,
    left: Floats,
    row_step: int,
    depth_step: int,
    panel: Floats,
    coming: Floats,
    coming_step: int,
) -> Tile:
    """start + left · panel. Meanwhile a line a step of what is `coming` moves into the cache."""
    sums = full(start, shape)
    for k in range(depth):
        column = load_column(left + k * depth_step, shape, row_step)
        sums = multiply_add(column, load(panel + k * COLUMNS, ROW), sums)
        prefetch(coming + k * coming_step, CACHE_LINE)
    return sums


@subroutine
def _copy_strips(
    job: MultiplyJob, top: int, rows: int, start: int, depth: int, summed: bool, scratch: Floats
) -> None:
    sums = scratch + _ROW_WORDS
    clear(sums, rows + COLUMNS)
    for k in range(depth):
        source, target = job.left + ((start + k) * job.rows + top), scratch + (_STRIPS + k * LINE)
        for row in range(0, rows, STRIP_ROWS):
            prefetch(source + (8 * job.rows + row), CACHE_LINE)
            store(target, load_part(source + row, CACHE_LINE, rows - row))
            target += STRIP_SIZE
        if summed:
            for row in range(0, rows, COLUMNS):
                store(sums + row, load(sums + row, ROW) + load_part(source + row, ROW, rows - row))
    if summed:
        for row in range(0, rows, COLUMNS):
            total = job.left_sums + (top + row)
            store_part(total, load_part(total, ROW, rows - row) + load(sums + row, ROW), rows - row)


@subroutine
def _write_rows(
    job: MultiplyJob, sums: Floats, row: int, rows: int, column: int, addend: Floats, last: bool, hashes: Bits
) -> None:
    """Finish a tile a row at a time, since an activation needs registers that a whole tile would fill."""
    count = job.columns - column
    for i in range(rows):
        at = (row + i) * job.columns + column
        z = load(sums + i * COLUMNS, ROW)
        if addend:
            z += load_part(addend + at, ROW, count)
        if last:
            z = finish(job.epilogue, z, at, column, count, hashes[i])
        store_part(job.out + at, z, count)


@inline
def _prefetch_tile(buffer: Floats, at: int, stride: int) -> None:
    if buffer:
        for i in range(ROWS):
            prefetch(buffer + (at + i * stride), ROW)


@Kernel
def _multiply_block(job: MultiplyJob, task: int, scratch: Floats) -> None:
    blocks, columns, epilogue = job.blocks, job.columns, job.epilogue
    top, first_column = task // blocks.across * blocks.rows, task % blocks.across * blocks.columns
    rows, end_column = min(blocks.rows, job.rows - top), min(first_column + blocks.columns, columns)
    hashes = as_bits(scratch + _ROW_WORDS)
    hash_rows(epilogue.dropout, top, rows, 0, hashes)

    start = 0
    while start < job.depth:
        depth = min(blocks.depth, job.depth - start)
        addend = job.out if start else job.addend
        last = (start + depth == job.depth) & (job.has_epilogue != 0)
        if job.transposed:
            _copy_strips(job, top, rows, start, depth, bool(job.left_sums) & (first_column == 0), scratch)

        for column in range(first_column, end_column, COLUMNS):
            next_column, next_start = column + COLUMNS, start
            if next_column >= end_column:
                next_column, next_start = first_column, start + depth
            if job.packed:
                panel = job.right + (column * job.depth + start * COLUMNS)
                coming, coming_step = job.right + (next_column * job.depth + next_start * COLUMNS), COLUMNS
            else:
                panel, source = scratch + _PANEL, job.right + (start * columns + column)
                for k in range(depth):
                    store(panel + k * COLUMNS, load_part(source + k * columns, ROW, columns - column))
                coming, coming_step = job.right + (next_start * columns + next_column), columns
            bias = load_part(job.bias + column, ROW, columns - column if bool(job.bias) & (start == 0) else 0)

            row = sweep = 0
            while row < rows:
                if job.transposed:
                    left = scratch + (_STRIPS + row // STRIP_ROWS * STRIP_SIZE + row % STRIP_ROWS)
                    row_step, depth_step = 1, LINE
                else:
                    left, row_step, depth_step = job.left + ((top + row) * job.depth + start), job.depth, 1
                # The first sweeps fetch the next panel, each one line of every row.
                wanted, step = (coming + sweep * LINE, coming_step) if sweep * LINE < COLUMNS else (panel, 0)
                at, height = (top + row) * columns + column, ROWS
                if row + ROWS <= rows:
                    _prefetch_tile(job.out, at, columns)
                    if not start:
                        _prefetch_tile(addend, at, columns)
                    if last:
                        _prefetch_tile(epilogue.saved, at, columns)
                        _prefetch_tile(epilogue.slope_at, at, columns)
                        _prefetch_tile(epilogue.residual, at, columns)
                    sums = _accumulate(BLOCK, bias, depth, left, row_step, depth_step, panel, wanted, step)
                    if last | (column + COLUMNS > columns):
                        store(scratch, sums, COLUMNS)
                        _write_rows(job, scratch, top + row, height, column, addend, last, hashes + row)
                    elif addend:
                        store(job.out + at, sums + load(addend + at, BLOCK, columns), columns)
                    else:
                        store(job.out + at, sums, columns)
                else:
                    height = min(2, rows - row)
                    row_step *= height - 1  # a lone row is read twice
                    pair = _accumulate(PAIR, bias, depth, left, row_step, depth_step, panel, wanted, step)
                    store(scratch, pair, COLUMNS)
                    _write_rows(job, scratch, top + row, height, column, addend, last, hashes + row)
                row += height
                sweep += 1
        start += depth


def _even(size: int, count: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` most evenly into at most `count` pieces."""
    return pieces(pieces(size, count), unit) * unit


@lru_cache(maxsize=4096)
def _blocks(rows: int, columns: int, depth: int, threads: int) -> Blocks:
    """The largest blocks that fit the cache and give every thread the same number."""
    threads = max(1, min(threads, max(rows, 16) * columns * depth // _TASK_WORK))
    down, across = pieces(rows, TUNING.block_rows), 1
    if rows >= 16 * ROWS * threads or columns < COLUMNS * threads:
        down = pieces(down, threads) * threads
    elif down % threads:
        across = threads
    block_rows, block_columns = _even(rows, down, ROWS), _even(columns, across, COLUMNS)
    across = pieces(columns, block_columns)
    block_depth = _even(depth, pieces(depth, TUNING.block_depth), LINE)
    return Blocks(block_rows, block_columns, block_depth, across, pieces(rows, block_rows) * across)


_NO_EPILOGUE = epilogue_job(Epilogue())


def _multiply(
    left: Buffer, right: Buffer, packed: bool, bias: Buffer, out: Buffer, epilogue: Epilogue
) -> None:
    (rows, columns), depth = out.shape, left.shape[1]
    if not (rows and columns):
        return
    activation, saved, _, dropout, residual = epilogue
    plain = activation == IDENTITY and saved is None and dropout is None
    addend, rest = (residual, _NO_EPILOGUE) if plain else (None, epilogue_job(epilogue))
    blocks = _blocks(rows, columns, depth, TEAM.size)
    job = MultiplyJob(
        left, False, right, packed, out, bias, addend, None, rows, columns, depth, blocks, not plain, rest
    )
    _multiply_block(job, blocks.tasks, _STRIPS)


def linear(x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
    _multiply(x, panels_of(weight), True, None if bias is None else bias.data, out, epilogue)


def linear_input_gradient(dy: Buffer, weight: Weight, dx: Buffer, epilogue: Epilogue) -> None:
    # Here the weight's rows already run along the lanes, so panels are cut from it as they are needed.
    _multiply(dy, weight.data, False, None, dx, epilogue)


def linear_weight_gradient(dy: Buffer, x: Buffer, weight: Weight, bias: Weight | None) -> None:
    (depth, rows), columns = dy.shape, x.shape[1]
    out, sums = weight.grad, None if bias is None else bias.grad
    if not (depth and rows) or (out is None and sums is None):
        return
    blocks = _blocks(rows, columns, depth, TEAM.size)
    if out is None:  # with no columns, only the strips are copied and summed
        columns, blocks = 0, blocks._replace(across=1, tasks=blocks.tasks // blocks.across)
    job = MultiplyJob(
        dy, True, x, False, out, None, out, sums, rows, columns, depth, blocks, False, _NO_EPILOGUE
    )
    _multiply_block(job, blocks.tasks, _SCRATCH)
