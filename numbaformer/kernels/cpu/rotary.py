"""RoPE, or rotary positions: rotating pairs of a head's features by angles that grow with the position."""

from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.storage import values_of
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, load_part, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR
from numbaformer.kernels.protocol import Buffer, Weight


class RotateJob(NamedTuple):
    x: Floats
    table: Floats
    positions: Integers
    out: Floats
    direction: float
    rows: int
    width: int
    turned: int  # the leading columns, which hold the queries and the keys
    half: int  # of a head
    task_rows: int


@Kernel
def _turn(job: RotateJob, task: int, scratch: Floats) -> None:
    width, half = job.width, job.half
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        x, out = job.x + row * width, job.out + row * width
        angles = job.table + job.positions[row] * 2 * half
        for i in range(0, half, LANES):
            count = half - i
            cosines = load_part(angles + i, VECTOR, count)
            sines = load_part(angles + (half + i), VECTOR, count) * job.direction
            for at in range(i, job.turned, 2 * half):
                first, second = load_part(x + at, VECTOR, count), load_part(x + (at + half), VECTOR, count)
                store_part(out + at, first * cosines - second * sines, count)
                store_part(out + (at + half), second * cosines + first * sines, count)
        for i in range(job.turned, width, LANES):
            store_part(out + i, load_part(x + i, VECTOR, width - i), width - i)


def rotate(x: Buffer, table: Weight, positions: Buffer, heads: int, direction: float, out: Buffer) -> None:
    (rows, width), head_size = x.shape, table.shape[1]
    task_rows = rows_per_task(width)
    job = RotateJob(
        x,
        values_of(table),
        positions,
        out,
        direction,
        rows,
        width,
        heads * head_size,
        head_size // 2,
        task_rows,
    )
    _turn(job, ceil_div(rows, task_rows))
