"""Element-wise arithmetic with broadcasting, and sums along either axis."""

import math
from typing import NamedTuple

from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cpu.gemm.storage import values_of
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import (
    ADD,
    DIVIDE,
    EXP,
    LOG,
    MULTIPLY,
    SIGMOID,
    SIGMOID_SLOPE,
    SILU,
    SILU_SLOPE,
    SUBTRACT,
    Buffer,
    Weight,
)


class OperandJob(NamedTuple):
    data: Floats  # absent for a number
    stride: int  # 0 for a weight, which every row shares
    is_wide: bool  # or else one element stands for a whole row
    number: float


class ArithmeticJob(NamedTuple):
    operator: int
    a: OperandJob
    b: OperandJob
    out: Floats
    rows: int
    width: int
    task_rows: int


@inline
def _load(operand: OperandJob, row: int, column: int, count: int) -> Tile:
    if operand.is_wide:
        return load_part(operand.data + (row * operand.stride + column), ROW, count, 1.0)
    return full(operand.data[row * operand.stride] if operand.data else operand.number, ROW)


@inline
def _apply(operator: int, a: Tile, b: Tile) -> Tile:
    if operator == ADD:
        return a + b
    if operator == SUBTRACT:
        return a - b
    if operator == DIVIDE:
        return a / b
    if operator == MULTIPLY:
        return a * b
    if operator == SIGMOID:
        return maths.sigmoid(a) * b
    if operator == SIGMOID_SLOPE:
        return maths.sigmoid_slope(a) * b
    if operator == SILU:
        return maths.silu(a) * b
    if operator == SILU_SLOPE:
        return maths.silu_slope(a) * b
    if operator == EXP:
        return maths.exp(a) * b
    return (math.log(a) if operator == LOG else math.sqrt(a)) * b


@Kernel
def _arithmetic(job: ArithmeticJob, task: int, scratch: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        for column in range(0, job.width, NR):
            count = job.width - column
            result = _apply(job.operator, _load(job.a, row, column, count), _load(job.b, row, column, count))
            store_part(job.out + (row * job.width + column), result, count)


def _operand_job(operand: protocol.Operand) -> OperandJob:
    if operand.buffer is not None:
        return OperandJob(operand.buffer, operand.buffer.shape[1], operand.buffer.shape[1] > 1, 0.0)
    if operand.weight is not None:
        return OperandJob(values := values_of(operand.weight), 0, values.size > 1, 0.0)
    return OperandJob(None, 0, False, operand.number)


def arithmetic(operator: int, a: protocol.Operand, b: protocol.Operand, out: Buffer) -> None:
    rows, width = out.shape
    job = ArithmeticJob(operator, _operand_job(a), _operand_job(b), out, rows, width, rows_per_task(width))
    _arithmetic(job, ceil_div(rows, job.task_rows))


class ReduceJob(NamedTuple):
    x: Floats
    out: Floats
    is_maximum: bool
    rows: int
    width: int
    task_rows: int


@Kernel
def _reduce(job: ReduceJob, task: int, scratch: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        x, neutral = job.x + row * job.width, -math.inf if job.is_maximum else 0.0
        total = full(neutral, ROW)
        for column in range(0, job.width, NR):
            values = load_part(x + column, ROW, job.width - column, neutral)
            total = maximum(values, total) if job.is_maximum else total + values
        job.out[row] = lane_maximum(total) if job.is_maximum else lane_sum(total)


def reduce_rows(x: Buffer, out: Buffer, is_maximum: bool) -> None:
    rows, width = x.shape
    job = ReduceJob(x, out, is_maximum, rows, width, rows_per_task(width))
    _reduce(job, ceil_div(rows, job.task_rows))


def add_column_sums(dy: Buffer, weight: Weight) -> None:
    if len(dy):
        add_partials(dy, weight.grad, weight.grad)
