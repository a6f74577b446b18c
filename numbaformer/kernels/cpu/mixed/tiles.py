"""A tile of the results in mixed precision: a panel of A by a panel of B. How its sums start and end."""

from typing import NamedTuple

from numbaformer.kernels.cpu.epilogue import EpilogueJob
from numbaformer.kernels.cpu.mixed.epilogue import SLOPE_WORDS, finish
from numbaformer.kernels.cpu.mixed.operand import A_WIDTH, Operand
from numbaformer.kernels.cpu.runtime.launch import ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
    Bits,
    Floats,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, TileType, full
from numbaformer.kernels.protocol import Buffer

SUMS = A_WIDTH * NR
_TILE_SLOPES = TileType(1, A_WIDTH * SLOPE_WORDS)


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


def room_for_slopes(rows: int, columns: int) -> Buffer:
    """For the `saved` of one product's epilogue, which is then the `slope_at` of another's."""
    return empty((ceil_div(rows, A_WIDTH) * A_WIDTH, ceil_div(columns, NR) * SLOPE_WORDS))


@inline
def _slopes_at(job: MixedGemmJob, row: int, column: int) -> int:
    """A tile's slopes lie together, in the order in which a task takes the tiles."""
    return (row * round_up(job.columns, NR) + column * A_WIDTH) // 4


@subroutine
def start_sums(job: MixedGemmJob, row: int, column: int, sums: Floats) -> None:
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
def write_sums(job: MixedGemmJob, row: int, column: int, sums: Floats, hashes: Bits) -> None:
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
