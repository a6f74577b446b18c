"""The bfloat16 GEMM in AMX's registers. Its jobs, blocks, panels and epilogue are those of `blocked`.

k is padded with zeros to a whole register. Rows past the last are multiplied as scratch memory has
them, and dropped.
"""

from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.gemm.b_operand import PANELS, ROWS, SPARE, b_at, pack_b
from numbaformer.kernels.cpu.gemm.blocked import (
    Block,
    GemmJob,
    Output,
    add_a_sums,
    bias_at,
    block_of,
    next_panel_at,
    output_of,
    prefetch_output,
    write_rows,
)
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd.amx import (
    AREA,
    GRID,
    SIDE,
    add_to_grid,
    claim,
    fill_grid,
    release,
    spill_grid,
)
from numbaformer.kernels.cpu.simd.bfloat16 import as_pairs, pair_neighbours, pair_rows
from numbaformer.kernels.cpu.simd.blocks import clear, round_up
from numbaformer.kernels.cpu.simd.functions import subroutine
from numbaformer.kernels.cpu.simd.pointer import LINE, Floats, as_bits, load, load_part, prefetch, store
from numbaformer.kernels.cpu.simd.target import NR, TUNING
from numbaformer.kernels.cpu.simd.tile import ROW, SQUARE, VECTOR, TileType, transposed

STEP = 2 * SIDE  # of k, in one register
BLOCK_ROWS = 8 * GRID
_ACROSS = TileType(1, STEP)
# Scratch memory, in order: sums, a row of the bias, a panel, a block of `a`, and its rows' dropout hashes.
_BIAS = max(GRID * NR, SPARE)
_PANEL = _BIAS + NR
_A_BLOCK = _PANEL + TUNING.kc * NR
_HASHES = _A_BLOCK + TUNING.kc * BLOCK_ROWS
SCRATCH = _HASHES + BLOCK_ROWS + LINE


@subroutine
def _pack_a(job: GemmJob, top: int, rows: int, start: int, kc: int, target: Floats) -> None:
    """As `[rows / SIDE, steps, SIDE, SIDE]`, so that a register's words lie together."""
    steps = round_up(kc, STEP) // STEP
    if not job.transposed:
        for row in range(rows):
            source = job.a + ((top + row) * job.k + start)
            place = target + (row // SIDE * steps * AREA + row % SIDE * SIDE)
            for step in range(steps):
                values = load_part(source + step * STEP, _ACROSS, kc - step * STEP)
                store(as_pairs(place + step * AREA), pair_neighbours(values))
        return
    for step in range(steps):
        for p in range(step * STEP, (step + 1) * STEP, 2):
            source, place = job.a + ((start + p) * job.rows + top), target + p // 2 * SIDE
            for row in range(0, rows, SIDE):
                upper = load_part(source + row, VECTOR, (rows - row) * (p < kc))
                lower = load_part(source + (job.rows + row), VECTOR, (rows - row) * (p + 1 < kc))
                store(as_pairs(place + row * steps * SIDE), pair_rows(upper, lower))
        for row in range(0, rows, SIDE):
            place = target + (row * steps * SIDE + step * AREA)
            store(place, transposed(load(place, SQUARE, SIDE)), SIDE)


@subroutine
def _multiply_panel(
    job: GemmJob,
    block: Block,
    column: int,
    steps: int,
    panel: Floats,
    next_b: tuple[Floats, int, int],
    output: Output,
    scratch: Floats,
) -> None:
    """Multiply a block of `a` by the panel at `column`. `next_b` is a corner, a stride and rows."""
    top, bottom, (fetched, stride, unfetched) = block.top, block.bottom, next_b
    store(scratch + _BIAS, bias_at(job, column, output.has_bias))
    products = round_up(bottom - top, GRID) // GRID * (NR // GRID) * steps
    rows_a_product = round_up(unfetched, products) // products
    for row in range(top, bottom, GRID):
        height, a, warmed = min(GRID, bottom - row), scratch + (_A_BLOCK + (row - top) * steps * SIDE), 0
        for half in range(0, NR, GRID):
            fill_grid(scratch + (_BIAS + half))
            for step in range(steps):
                upper, b = a + step * AREA, as_pairs(panel + (step * SIDE * NR + half))
                add_to_grid(upper, upper + steps * AREA, b, height > SIDE)
                for _ in range(min(2, height - warmed)):  # a few rows at a time, or the burst would stall
                    prefetch_output(job, output, (row + warmed) * job.columns + column, ROW)
                    warmed += 1
                for _ in range(min(unfetched, rows_a_product)):
                    prefetch(fetched, ROW)
                    fetched, unfetched = fetched + stride, unfetched - 1
            spill_grid(scratch + half)
        write_rows(job, scratch, output, row, height, column, as_bits(scratch + (_HASHES + row - top)))


@Kernel
def gemm_amx_bfloat16(job: GemmJob, task: int, scratch: Floats) -> None:
    blocks, columns = job.blocks, job.columns
    block = block_of(job, task)
    top, bottom, c = block.top, block.bottom, job.out + block.split * job.rows * columns
    hash_rows(job.epilogue.dropout, top, bottom - top, 0, as_bits(scratch + _HASHES))
    claim()
    for start in range(block.begin, block.end, blocks.kc):
        kc = min(blocks.kc, block.end - start)
        steps, output = round_up(kc, STEP) // STEP, output_of(job, c, block.begin, start, kc)
        _pack_a(job, top, bottom - top, start, kc, scratch + _A_BLOCK)
        if bool(job.a_sums) & (block.left == 0):
            add_a_sums(job, block, start, kc)
        for column in range(block.left, block.right, NR):
            next_column, next_start = next_panel_at(block, column, start, kc)
            coming = b_at(job.b, next_column, next_start)
            if job.b.layout == PANELS:
                panel, next_b = b_at(job.b, column, start), (coming, NR, steps * SIDE)
            else:
                panel, real = scratch + _PANEL, (kc + 1) // 2
                pack_b(job.b, as_pairs(panel), column, start, kc, scratch)
                clear(panel + real * NR, NR, steps * SIDE - real, NR)
                next_b = coming, columns, kc * (job.b.layout == ROWS)
            _multiply_panel(job, block, column, steps, panel, next_b, output, scratch)
    release()
