"""The GEMM of `mixed.gemm` in AMX's registers, with the same bits: a group is one multiplication there."""

from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.mixed.operand import A_WIDTH, QUADS, RECORD, SCALE, START, record_at
from numbaformer.kernels.cpu.mixed.tiles import SUMS, MixedGemmJob, start_sums, write_sums
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.amx import AREA, SIDE
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import widened
from numbaformer.kernels.cpu.simd.pointer import LINE, Floats, as_bits, as_integers, load, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, TileType, multiply_add, transposed

_LEVELS = TileType(QUADS, A_WIDTH)
# Scratch memory, in order: sums, a group's products, the rows' dropout hashes, and a panel's levels by row.
_PRODUCTS, _HASHES, BY_ROW = SUMS, 2 * SUMS, 2 * SUMS + LINE


@subroutine
def _transpose_panel(a: Floats, groups: int, by_row: Floats) -> None:
    """AMX wants each row of A to lie in one piece."""
    for group in range(groups):
        store(by_row + group * AREA, transposed(load(a + group * RECORD * A_WIDTH, _LEVELS, A_WIDTH)), SIDE)


@inline
def _multiply_group(by_row: Floats, b: Floats, products: Floats) -> None:
    levels = as_integers(b)
    amx.clear_grid()
    amx.fill(4, by_row, SIDE)
    amx.fill_once(6, levels, NR)
    amx.add_product(0, 4, 6, levels)
    amx.fill_once(7, levels + SIDE, NR)
    amx.add_product(1, 4, 7, levels)
    amx.fill_once(6, levels + 2 * SIDE, NR)
    amx.add_product(2, 4, 6, levels)
    amx.fill_once(7, levels + 3 * SIDE, NR)
    amx.add_product(3, 4, 7, levels)
    amx.spill(0, products, NR)
    amx.spill(1, products + SIDE, NR)
    amx.spill(2, products + 2 * SIDE, NR)
    amx.spill(3, products + 3 * SIDE, NR)


@subroutine
def _add_products(a: Floats, b: Floats, groups: int, scratch: Floats) -> None:
    for group in range(groups):
        _multiply_group(scratch + (BY_ROW + group * AREA), b, scratch + _PRODUCTS)
        for i in range(A_WIDTH):
            sums = scratch + i * NR
            integers = load(as_integers(sums + _PRODUCTS), ROW) + as_integers(a)[START * A_WIDTH + i]
            products = widened(integers) * load(b + SCALE * NR, ROW)
            store(sums, multiply_add(products, a[SCALE * A_WIDTH + i], load(sums, ROW)))
        a += RECORD * A_WIDTH
        b += RECORD * NR


@Kernel
def gemm_amx_mixed(job: MixedGemmJob, task: int, scratch: Floats) -> None:
    top, left = task // job.across * job.task_rows, task % job.across * job.task_columns
    hashes = as_bits(scratch + _HASHES)
    amx.claim()
    for row in range(top, min(top + job.task_rows, job.rows), A_WIDTH):
        hash_rows(job.epilogue.dropout, row, min(A_WIDTH, job.rows - row), 0, hashes)
        _transpose_panel(record_at(job.a, row, 0), job.a.groups, scratch + BY_ROW)
        for column in range(left, min(left + job.task_columns, job.columns), NR):
            start_sums(job, row, column, scratch)
            _add_products(record_at(job.a, row, 0), record_at(job.b, column, 0), job.a.groups, scratch)
            write_sums(job, row, column, scratch, hashes)
    amx.release()
