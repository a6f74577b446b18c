"""C = epilogue(A · B + bias) for two operands with block scales. It serves all three of a layer's products.

A group's products are summed as integers, in registers. They are then scaled, and added to float32 sums
that stay in L1. Bytes are so small that both panels can stream from L2, so there is no loop over blocks of
k, and each element of C is written once. k alone fixes the order of its terms.
"""

from functools import lru_cache

from numbaformer.kernels.cpu.epilogue import epilogue_job, hash_rows
from numbaformer.kernels.cpu.gemm.int8_microkernel import eight_steps
from numbaformer.kernels.cpu.gemm.microkernel import Strided
from numbaformer.kernels.cpu.mixed.amx_gemm import BY_ROW, gemm_amx_mixed
from numbaformer.kernels.cpu.mixed.operand import A_WIDTH, RECORD, SCALE, START, Operand, record_at
from numbaformer.kernels.cpu.mixed.tiles import SUMS, MixedGemmJob, start_sums, write_sums
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.functions import subroutine
from numbaformer.kernels.cpu.simd.int8 import widened
from numbaformer.kernels.cpu.simd.pointer import (
    Floats,
    as_bits,
    as_integers,
    load,
    load_column,
    store,
)
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, TileType, multiply_add
from numbaformer.kernels.projections import MIXED_GROUP as GROUP
from numbaformer.kernels.protocol import Buffer, Epilogue

_HEIGHT = 4
_TILE = TileType(_HEIGHT, NR)
_BLOCK_WORDS = 1 << 16  # of a task's panels of B: 256 kB, which stay in L2 while the panels of A pass by
_TASK_WORK = 1 << 21  # multiply-adds that are worth a task
_TASKS_A_THREAD = 8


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


@Kernel
def gemm_mixed(job: MixedGemmJob, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    sums, hashes = scratch, as_bits(scratch + SUMS)
    for row in range(top, min(top + job.task_rows, job.rows), A_WIDTH):
        hash_rows(job.epilogue.dropout, row, min(A_WIDTH, job.rows - row), 0, hashes)
        for column in range(left, min(left + job.task_columns, job.columns), NR):
            start_sums(job, row, column, sums)
            _add_products(record_at(job.a, row, 0), record_at(job.b, column, 0), job.a.groups, sums)
            write_sums(job, row, column, sums, hashes)


@lru_cache(maxsize=4096)
def _task_shape(rows: int, columns: int, k: int, threads: int) -> tuple[int, int]:
    """As many columns as L2 holds, and then few enough rows to give every thread several tasks."""
    row_panels, column_panels = ceil_div(rows, A_WIDTH), ceil_div(columns, NR)
    panel_words = max(1, k * NR * RECORD // GROUP)
    tasks = max(1, min(_TASKS_A_THREAD * threads, rows * columns * k // _TASK_WORK))
    across = max(ceil_div(column_panels * panel_words, _BLOCK_WORDS), tasks // row_panels)
    down = ceil_div(tasks, min(across, column_panels))
    return ceil_div(row_panels, down) * A_WIDTH, ceil_div(column_panels, across) * NR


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
    tasks = ceil_div(rows, height) * across
    if amx.is_granted():
        gemm_amx_mixed(job, tasks, BY_ROW + a.groups * amx.AREA)
    else:
        gemm_mixed(job, tasks, SUMS + A_WIDTH)
