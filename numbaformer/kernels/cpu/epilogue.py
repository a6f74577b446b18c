"""What happens to a row of results on its way to memory, and the kernel that does only that."""

from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Bits, Floats, as_bits, load_part, store, store_part
from numbaformer.kernels.cpu.simd.target import LANES, NR
from numbaformer.kernels.cpu.simd.tile import ROW, VECTOR, Tile, count_from, unsigned
from numbaformer.kernels.protocol import GELU, GELU_TANH, RELU, TANH, Buffer, Dropout, Epilogue


class DropoutJob(NamedTuple):
    keys: Bits  # absent when there is no dropout
    site: int
    threshold: int
    scale: float


class EpilogueJob(NamedTuple):
    activation: int
    saved: Floats
    slope_at: Floats
    dropout: DropoutJob
    residual: Floats


_NO_DROPOUT = DropoutJob(None, 0, 0, 1.0)


def dropout_job(dropout: Dropout | None) -> DropoutJob:
    if dropout is None:
        return _NO_DROPOUT
    return DropoutJob(dropout.keys, dropout.site & 0xFFFFFFFF, dropout.threshold, dropout.scale)


def epilogue_job(epilogue: Epilogue) -> EpilogueJob:
    activation, saved, slope_at, dropout, residual = epilogue
    return EpilogueJob(activation, saved, slope_at, dropout_job(dropout), residual)


@subroutine
def hash_rows(dropout: DropoutJob, first: int, count: int, head: int, hashes: Bits) -> None:
    """Find where the draws of `count` tokens start. `hashes` has room for a whole number of vectors."""
    if dropout.keys:
        for i in range(0, count, LANES):
            keys = load_part(dropout.keys + (first + i), VECTOR, count - i)
            store(hashes + i, maths.row_hash(keys, dropout.site, head))


@inline
def drop(dropout: DropoutJob, values: Tile, row_hash: int, column: int) -> Tile:
    kept = maths.keeps(row_hash, unsigned(count_from(column, ROW)), dropout.threshold)
    return maths.where(kept, values * dropout.scale, 0.0)


@inline
def finish(epilogue: EpilogueJob, z: Tile, at: int, column: int, count: int, row_hash: int) -> Tile:
    """Apply the epilogue to part of a row, of which `count` elements from offset `at` are real."""
    activation = epilogue.activation
    if epilogue.saved:
        store_part(epilogue.saved + at, z, count)
    if epilogue.slope_at:
        x = load_part(epilogue.slope_at + at, ROW, count)
        if activation == RELU:
            z *= maths.relu_slope(x)
        elif activation == GELU:
            z *= maths.gelu_slope(x)
        elif activation == GELU_TANH:
            z *= maths.gelu_tanh_slope(x)
        elif activation == TANH:
            z *= maths.tanh_slope(x)
    elif activation == RELU:
        z = maths.relu(z)
    elif activation == GELU:
        z = maths.gelu(z)
    elif activation == GELU_TANH:
        z = maths.gelu_tanh(z)
    elif activation == TANH:
        z = maths.tanh(z)
    if epilogue.dropout.keys:
        z = drop(epilogue.dropout, z, row_hash, column)
    if epilogue.residual:
        z += load_part(epilogue.residual + at, ROW, count)
    return z


class ElementwiseJob(NamedTuple):
    x: Floats
    out: Floats
    rows: int
    width: int
    task_rows: int
    epilogue: EpilogueJob


@Kernel
def _apply(job: ElementwiseJob, task: int, scratch: Floats) -> None:
    first, width, hashes = task * job.task_rows, job.width, as_bits(scratch)
    rows = min(job.task_rows, job.rows - first)
    hash_rows(job.epilogue.dropout, first, rows, 0, hashes)
    for row in range(rows):
        for column in range(0, width, NR):
            at, count = (first + row) * width + column, width - column
            z = load_part(job.x + at, ROW, count)
            store_part(job.out + at, finish(job.epilogue, z, at, column, count, hashes[row]), count)


def elementwise(x: Buffer, out: Buffer, epilogue: Epilogue) -> None:
    rows, width = x.shape
    task_rows = rows_per_task(width)
    job = ElementwiseJob(x, out, rows, width, task_rows, epilogue_job(epilogue))
    _apply(job, ceil_div(rows, task_rows), task_rows)
