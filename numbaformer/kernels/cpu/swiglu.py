"""SwiGLU, forward and backward: one half of a row's features gates the other."""

from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW
from numbaformer.kernels.protocol import Buffer


class GateJob(NamedTuple):
    x: Floats  # [rows, 2 · width]
    y: Floats  # [rows, width]: the result, or its gradient
    dx: Floats
    rows: int
    width: int
    task_rows: int


@Kernel
def _gate(job: GateJob, task: int, scratch: Floats) -> None:
    width = job.width
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        for i in range(0, width, NR):
            at, count = 2 * row * width + i, width - i
            gate, value = load_part(job.x + at, ROW, count), load_part(job.x + (at + width), ROW, count)
            store_part(job.y + (row * width + i), maths.silu(gate) * value, count)


@Kernel
def _gate_backward(job: GateJob, task: int, scratch: Floats) -> None:
    width = job.width
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        for i in range(0, width, NR):
            at, count = 2 * row * width + i, width - i
            gate, value = load_part(job.x + at, ROW, count), load_part(job.x + (at + width), ROW, count)
            dy = load_part(job.y + (row * width + i), ROW, count)
            dgate, dvalue = dy * value * maths.silu_slope(gate), dy * maths.silu(gate)
            store_part(job.dx + at, dgate, count)
            store_part(job.dx + (at + width), dvalue, count)


def swiglu(x: Buffer, out: Buffer) -> None:
    rows, width = out.shape
    task_rows = rows_per_task(2 * width)
    _gate(GateJob(x, out, None, rows, width, task_rows), ceil_div(rows, task_rows))


def swiglu_backward(dy: Buffer, x: Buffer, dx: Buffer) -> None:
    rows, width = dy.shape
    task_rows = rows_per_task(2 * width)
    _gate_backward(GateJob(x, dy, dx, rows, width, task_rows), ceil_div(rows, task_rows))
