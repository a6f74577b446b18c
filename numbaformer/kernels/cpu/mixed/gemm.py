"""C = epilogue(A · B + bias) for two operands with block scales. It serves all three of a layer's products.

A group's products are summed as integers, in registers. They are then scaled, and added to float32 sums
that stay in L1. Bytes are so small that both panels can stream from L2, so there is no loop over blocks of
k, and each element of C is written once. k alone fixes the order of its terms.
"""

from functools import lru_cache
from typing import NamedTuple

from numbaformer.kernels.cpu.epilogue import EpilogueJob, epilogue_job, hash_rows
from numbaformer.kernels.cpu.gemm.int8_microkernel import eight_steps
from numbaformer.kernels.cpu.gemm.microkernel import Strided
from numbaformer.kernels.cpu.mixed.epilogue import SLOPE_WORDS, finish
from numbaformer.kernels.cpu.mixed.operand import A_WIDTH, GROUP, RECORD, SCALE, START, Operand, record_at
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import widened
from numbaformer.kernels.cpu.simd.pointer import (
    Bits,
    Floats,
    as_bits,
    as_integers,
    load,
    load_column,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, TileType, full, multiply_add
from numbaformer.kernels.protocol import Buffer, Epilogue

_HEIGHT = 4
_TILE = TileType(_HEIGHT, NR)
_SUMS = A_WIDTH * NR
_TILE_SLOPES = TileType(1, A_WIDTH * SLOPE_WORDS)
_BLOCK_WORDS = 1 << 16  # of a task's panels of B: 256 kB, which stay in L2 while the panels of A pass by
_TASK_WORK = 1 << 21  # multiply-adds that are worth a task
_TASKS_A_THREAD = 8


class MixedGemmJob(NamedTuple):
    a: Operand
    b: Operand
    bias: Floats
    out: Floats
    rows: int
    columns: int
    task_rows: int
    task_columns: int
    across: int
    is_plain: bool  # whether the epilogue is at most a residual, which may then be `out` itself
    epilogue: EpilogueJob
    k: int

    def flop(self) -> float:
        return 2 * self.rows * self.columns * self.k


@subroutine
def _add_products(a: Floats, b: Floats, groups: int, sums: Floats) -> None:
    """Add a panel of A times a panel of B to `[A_WIDTH, NR]` sums."""
    for _ in range(groups):
        for i in range(0, A_WIDTH, _HEIGHT):
            levels = Strided(as_integers(a + i), 1, A_WIDTH)
            integers = load_column(levels.corner + START * A_WIDTH, _TILE, 1)
            integers = eight_steps(integers, _TILE, 0, levels, as_integers(b))
            integers = eight_steps(integers, _TILE, 8, levels, as_integers(b))
            products = widened(integers) * load(b + SCALE * NR, ROW)
            scales = load_column(a + (SCALE * A_WIDTH + i), _TILE, 1)
            store(sums + i * NR, multiply_add(products, scales, load(sums + i * NR, _TILE, NR)), NR)
        a += RECORD * A_WIDTH
        b += RECORD * NR


@inline
def _slopes_at(job: MixedGemmJob, row: int, column: int) -> int:
    """A tile's slopes lie together, in the order in which a task takes the tiles."""
    return (row * round_up(job.columns, NR) + column * A_WIDTH) // 4


@subroutine
def _start_sums(job: MixedGemmJob, row: int, column: int, sums: Floats) -> None:
    """Start from the bias, and fetch all that writing the results will touch."""
    bias = load_part(job.bias + column, ROW, job.columns - column) if job.bias else full(0.0, ROW)
    for i in range(A_WIDTH):
        at = (row + i) * job.columns + column
        store(sums + i * NR, bias)
        prefetch(job.out + at, ROW)
        if job.epilogue.residual:
            prefetch(job.epilogue.residual + at, ROW)
    if job.epilogue.slope_at:
        prefetch(job.epilogue.slope_at + _slopes_at(job, row, column), _TILE_SLOPES)


@subroutine
def _write_sums(job: MixedGemmJob, row: int, column: int, sums: Floats, hashes: Bits) -> None:
    rows, count = min(A_WIDTH, job.rows - row), job.columns - column
    at, residual = row * job.columns + column, job.epilogue.residual
    if job.is_plain and count >= NR:
        for i in range(rows):
            z = load(sums + i * NR, ROW)
            store(job.out + at, z + load(residual + at, ROW) if residual else z)
            at += job.columns
        return
    slopes = _slopes_at(job, row, column)
    for i in range(rows):
        z = finish(
            job.epilogue, load(sums + i * NR, ROW), at, slopes + i * SLOPE_WORDS, column, count, hashes[i]
        )
        store_part(job.out + at, z, count)
        at += job.columns


@Kernel
def _multiply(job: MixedGemmJob, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    sums, hashes = scratch, as_bits(scratch + _SUMS)
    for row in range(top, min(top + job.task_rows, job.rows), A_WIDTH):
        hash_rows(job.epilogue.dropout, row, min(A_WIDTH, job.rows - row), 0, hashes)
        for column in range(left, min(left + job.task_columns, job.columns), NR):
            _start_sums(job, row, column, sums)
            _add_products(record_at(job.a, row, 0), record_at(job.b, column, 0), job.a.groups, sums)
            _write_sums(job, row, column, sums, hashes)


@lru_cache(maxsize=4096)
def _task_shape(rows: int, columns: int, k: int, threads: int) -> tuple[int, int]:
    """As many columns as L2 holds, and then few enough rows to give every thread several tasks."""
    row_panels, column_panels = ceil_div(rows, A_WIDTH), ceil_div(columns, NR)
    panel_words = max(1, k * NR * RECORD // GROUP)
    tasks = max(1, min(_TASKS_A_THREAD * threads, rows * columns * k // _TASK_WORK))
    across = max(ceil_div(column_panels * panel_words, _BLOCK_WORDS), tasks // row_panels)
    down = ceil_div(tasks, min(across, column_panels))
    return ceil_div(row_panels, down) * A_WIDTH, ceil_div(column_panels, across) * NR


def room_for_slopes(rows: int, columns: int) -> Buffer:
    """For the `saved` of one product's epilogue, which is then the `slope_at` of another's."""
    return empty((ceil_div(rows, A_WIDTH) * A_WIDTH, ceil_div(columns, NR) * SLOPE_WORDS))


def multiply(a: Operand, b: Operand, k: int, bias: Buffer | None, out: Buffer, epilogue: Epilogue) -> None:
    rows, columns = out.shape
    if not rows:
        return
    height, width = _task_shape(rows, columns, k, THREADS.size)
    across = ceil_div(columns, width)
    sizes = rows, columns, height, width, across
    job = MixedGemmJob(
        a, b, bias, out, *sizes, epilogue.is_plain and epilogue.slope_at is None, epilogue_job(epilogue), k
    )
    _multiply(job, ceil_div(rows, height) * across, _SUMS + A_WIDTH)
