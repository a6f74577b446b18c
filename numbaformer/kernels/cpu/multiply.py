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
from numbaformer.kernels.cpu.panels import panels_of
from numbaformer.kernels.cpu.pointer import (
    CACHE_LINE,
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

# Scratch memory, in order: a tile, a panel, and a dropout hash for each row of the block.
_PANEL = ROWS * COLUMNS
_HASHES = _PANEL + TUNING.block_depth * COLUMNS
_SCRATCH = _HASHES + TUNING.block_rows + LINE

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
    sums: Tile,
    shape: TileType,
    steps: range,
    left: tuple[Floats, int, int],
    panel: Floats,
    next_left: tuple[Floats, int],
    next_panel: tuple[Floats, int],
) -> Tile:
    """sums + left · panel, while a line a step of each next operand moves into the cache."""
    corner, row_step, depth_step = left
    for k in steps:
        column = load_column(corner + k * depth_step, shape, row_step)
        sums = multiply_add(column, load(panel + k * COLUMNS, ROW), sums)
        prefetch(next_left[0] + k * next_left[1], CACHE_LINE)
        prefetch(next_panel[0] + k * next_panel[1], CACHE_LINE)
    return sums


@inline
def _prefetch_row(buffer: Floats, at: int) -> None:
    if buffer:
        prefetch(buffer + at, ROW)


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


@subroutine
def _sweep(
    job: MultiplyJob,
    rows: tuple[int, int],
    column: int,
    start: int,
    depth: int,
    panel: Floats,
    coming: tuple[Floats, int],
    scratch: Floats,
) -> None:
    """Multiply some rows of `left` by the panel at `column`, over one stretch of the depth."""
    (top, bottom), columns, epilogue = rows, job.columns, job.epilogue
    addend = job.out if start else job.addend
    last = (start + depth == job.depth) & (job.has_epilogue != 0)
    bias = load_part(job.bias + column, ROW, columns - column if bool(job.bias) & (start == 0) else 0)
    row_step, depth_step = (1, job.rows) if job.transposed else (job.depth, 1)
    share = (depth + ROWS - 1) // ROWS

    row, line = top, 0
    while row < bottom:
        corner, at = job.left + (row * row_step + start * depth_step), row * columns + column
        if job.transposed:
            next_left = corner + 2 * LINE, depth_step
        else:  # the next tile's rows, if they are one run; the processor follows longer rows by itself
            next_left = corner + ROWS * row_step, ROWS if depth == job.depth else 0
        next_panel = (coming[0] + line, coming[1]) if line < COLUMNS else (panel, 0)

        height = ROWS if row + ROWS <= bottom else min(2, bottom - row)
        finished = False
        if height == ROWS:
            sums, left = full(bias, BLOCK), (corner, row_step, depth_step)
            for i in range(ROWS):  # what the results will touch comes a row at a time: a burst would stall
                prefetch(job.out + (at + i * columns), ROW)
                _prefetch_row(job.addend, at + i * columns)
                if last:
                    _prefetch_row(epilogue.saved, at + i * columns)
                    _prefetch_row(epilogue.slope_at, at + i * columns)
                    _prefetch_row(epilogue.residual, at + i * columns)
                steps = range(i * share, min(depth, (i + 1) * share))
                sums = _accumulate(sums, BLOCK, steps, left, panel, next_left, next_panel)
            finished = (not last) & (column + COLUMNS <= columns)
            if not finished:
                store(scratch, sums, COLUMNS)
            elif addend:
                store(job.out + at, sums + load(addend + at, BLOCK, columns), columns)
            else:
                store(job.out + at, sums, columns)
        else:
            left = corner, row_step * (height - 1), depth_step  # a lone row is read twice
            pair = _accumulate(full(bias, PAIR), PAIR, range(depth), left, panel, (corner, 0), next_panel)
            store(scratch, pair, COLUMNS)
        if not finished:
            _write_rows(
                job, scratch, row, height, column, addend, last, as_bits(scratch + (_HASHES + row - top))
            )
        row += height
        line += LINE


@subroutine
def _add_left_sums(job: MultiplyJob, top: int, bottom: int, start: int, depth: int) -> None:
    for row in range(top, bottom, COLUMNS):
        sums, total, count = full(0.0, ROW), job.left_sums + row, bottom - row
        for k in range(start, start + depth):
            sums += load_part(job.left + (k * job.rows + row), ROW, count)
        store_part(total, load_part(total, ROW, count) + sums, count)


@Kernel
def _multiply_block(job: MultiplyJob, task: int, scratch: Floats) -> None:
    blocks, columns = job.blocks, job.columns
    top, first_column = task // blocks.across * blocks.rows, task % blocks.across * blocks.columns
    bottom, end_column = min(top + blocks.rows, job.rows), min(first_column + blocks.columns, columns)
    hash_rows(job.epilogue.dropout, top, bottom - top, 0, as_bits(scratch + _HASHES))
    for start in range(0, job.depth, blocks.depth):
        depth = min(blocks.depth, job.depth - start)
        for column in range(first_column, end_column, COLUMNS):
            next_column, next_start = column + COLUMNS, start
            if next_column >= end_column:
                next_column, next_start = first_column, start + depth
            if job.packed:
                panel = job.right + (column * job.depth + start * COLUMNS)
                coming = job.right + (next_column * job.depth + next_start * COLUMNS), COLUMNS
            else:
                panel, source = scratch + _PANEL, job.right + (start * columns + column)
                for k in range(depth):
                    store(panel + k * COLUMNS, load_part(source + k * columns, ROW, columns - column))
                coming = job.right + (next_start * columns + next_column), columns
            _sweep(job, (top, bottom), column, start, depth, panel, coming, scratch)
        if bool(job.left_sums) & (first_column == 0):
            _add_left_sums(job, top, bottom, start, depth)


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
    _multiply_block(job, blocks.tasks, _SCRATCH)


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
    if out is None:  # with no columns, only the sums of dy are found
        columns, blocks = 0, blocks._replace(across=1, tasks=blocks.tasks // blocks.across)
    job = MultiplyJob(
        dy, True, x, False, out, None, out, sums, rows, columns, depth, blocks, False, _NO_EPILOGUE
    )
    _multiply_block(job, blocks.tasks, _SCRATCH)
