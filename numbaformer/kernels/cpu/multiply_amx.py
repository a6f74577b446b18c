"""The bfloat16 multiply in AMX's registers. Its jobs, blocks, panels and epilogue are those of `multiply`.

The depth is padded with zeros to a whole register. Rows past the last are multiplied as scratch memory has
them, and dropped.
"""

from numbaformer.kernels.cpu.amx import AREA, GRID, SIDE, add_to_grid, claim, fill_grid, release, spill_grid
from numbaformer.kernels.cpu.bfloat16 import as_pairs, pair_neighbours, pair_rows
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.jit import subroutine
from numbaformer.kernels.cpu.launch import Kernel
from numbaformer.kernels.cpu.moves import clear, round_up
from numbaformer.kernels.cpu.multiply import (
    MultiplyJob,
    Results,
    add_left_sums,
    bias_at,
    block_of,
    next_panel_at,
    prefetch_results,
    results_of,
    write_rows,
)
from numbaformer.kernels.cpu.operands import pack_down
from numbaformer.kernels.cpu.pointer import LINE, Floats, as_bits, load, load_part, prefetch, store
from numbaformer.kernels.cpu.target import COLUMNS, TUNING
from numbaformer.kernels.cpu.tile import ROW, SQUARE, VECTOR, TileType, transposed

STEP = 2 * SIDE  # of the depth, in one register
BLOCK_ROWS = 8 * GRID
_ACROSS = TileType(1, STEP)
# Scratch memory, in order: sums, a row of the bias, a panel, a block of `left`, and its rows' dropout hashes.
_BIAS = GRID * COLUMNS
_PANEL = _BIAS + COLUMNS
_LEFT = _PANEL + TUNING.block_depth * COLUMNS
_HASHES = _LEFT + TUNING.block_depth * BLOCK_ROWS
SCRATCH = _HASHES + BLOCK_ROWS + LINE


@subroutine
def _pack_left(job: MultiplyJob, top: int, rows: int, start: int, depth: int, target: Floats) -> None:
    """As `[rows / SIDE, steps, SIDE, SIDE]`, so that a register's words lie together."""
    steps = round_up(depth, STEP) // STEP
    if not job.transposed:
        for row in range(rows):
            source = job.left + ((top + row) * job.depth + start)
            place = target + (row // SIDE * steps * AREA + row % SIDE * SIDE)
            for step in range(steps):
                values = load_part(source + step * STEP, _ACROSS, depth - step * STEP)
                store(as_pairs(place + step * AREA), pair_neighbours(values))
        return
    for step in range(steps):
        for k in range(step * STEP, (step + 1) * STEP, 2):
            source, place = job.left + ((start + k) * job.rows + top), target + k // 2 * SIDE
            for row in range(0, rows, SIDE):
                upper = load_part(source + row, VECTOR, (rows - row) * (k < depth))
                lower = load_part(source + (job.rows + row), VECTOR, (rows - row) * (k + 1 < depth))
                store(as_pairs(place + row * steps * SIDE), pair_rows(upper, lower))
        for row in range(0, rows, SIDE):
            place = target + (row * steps * SIDE + step * AREA)
            store(place, transposed(load(place, SQUARE, SIDE)), SIDE)


@subroutine
def _sweep(
    job: MultiplyJob,
    rows: tuple[int, int],
    column: int,
    steps: int,
    panel: Floats,
    coming: tuple[Floats, int, int],
    results: Results,
    scratch: Floats,
) -> None:
    """Multiply a block of `left` by the panel at `column`. `coming` is the next's corner, stride and rows."""
    (top, bottom), (out, first, _, last), (fetched, stride, unfetched) = rows, results, coming
    store(scratch + _BIAS, bias_at(job, column, first))
    turns = round_up(bottom - top, GRID) // GRID * (COLUMNS // GRID) * steps
    share = round_up(unfetched, turns) // turns
    for row in range(top, bottom, GRID):
        height, left, warmed = min(GRID, bottom - row), scratch + (_LEFT + (row - top) * steps * SIDE), 0
        for half in range(0, COLUMNS, GRID):
            fill_grid(scratch + (_BIAS + half))
            for step in range(steps):
                upper, right = left + step * AREA, as_pairs(panel + (step * SIDE * COLUMNS + half))
                add_to_grid(upper, upper + steps * AREA, right, height > SIDE)
                for _ in range(min(2, height - warmed)):  # a few rows at a time, or the burst would stall
                    prefetch_results(job, out, last, (row + warmed) * job.columns + column, ROW)
                    warmed += 1
                for _ in range(min(unfetched, share)):
                    prefetch(fetched, ROW)
                    fetched, unfetched = fetched + stride, unfetched - 1
            spill_grid(scratch + half)
        write_rows(job, scratch, results, row, height, column, as_bits(scratch + (_HASHES + row - top)))


@Kernel
def amx_pairs(job: MultiplyJob, task: int, scratch: Floats) -> None:
    blocks, columns, words = job.blocks, job.columns, round_up(job.depth, STEP) // 2
    (top, bottom), (first_column, end_column), (begin, end), layer = block_of(job, task)
    out = job.out + layer * job.rows * columns
    hash_rows(job.epilogue.dropout, top, bottom - top, 0, as_bits(scratch + _HASHES))
    claim()
    for start in range(begin, end, blocks.depth):
        depth = min(blocks.depth, end - start)
        steps, results = round_up(depth, STEP) // STEP, results_of(job, out, begin, start, depth)
        _pack_left(job, top, bottom - top, start, depth, scratch + _LEFT)
        if bool(job.left_sums) & (first_column == 0):
            add_left_sums(job, job.left_sums + layer * job.rows, top, bottom, start, depth)
        for column in range(first_column, end_column, COLUMNS):
            next_column, next_start = next_panel_at(column, first_column, end_column, start, depth)
            if job.packed:
                panel = job.right + (column * words + start // 2 * COLUMNS)
                coming = job.right + (next_column * words + next_start // 2 * COLUMNS), COLUMNS, steps * SIDE
            else:
                panel, source = scratch + _PANEL, job.right + (start * columns + column)
                real = (depth + 1) // 2
                pack_down(as_pairs(panel), COLUMNS, source, columns, depth, min(COLUMNS, columns - column))
                clear(panel + real * COLUMNS, COLUMNS, steps * SIDE - real, COLUMNS)
                coming = job.right + (next_start * columns + next_column), columns, depth
            _sweep(job, (top, bottom), column, steps, panel, coming, results, scratch)
    release()
