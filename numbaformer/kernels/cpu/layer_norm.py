"""LayerNorm, forward and backward. RMSNorm is the same with a mean that is taken to be 0."""

import math
from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import clear
from numbaformer.kernels.cpu.simd.pointer import Floats, load, load_part, store, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, full, lane_sum
from numbaformer.kernels.protocol import Buffer, Norm


class NormJob(NamedTuple):
    x: Floats
    weight: Floats
    bias: Floats
    out: Floats
    statistics: Floats
    eps: float
    centred: bool
    rows: int
    width: int
    task_rows: int


@Kernel
def _normalise(job: NormJob, task: int, scratch: Floats) -> None:
    width, share = job.width, np.float32(1 / job.width)
    first, end = task * job.task_rows, min((task + 1) * job.task_rows, job.rows)
    # Each step runs over all the rows, so that one row's wait for its sum overlaps the next row's work.
    for row in range(first, end):
        x, sums, pivot = job.x + row * width, full(0.0, ROW), np.float32(0)
        if job.centred:
            pivot = x[0]  # summing distances from it keeps the digits that a large mean would take
            for i in range(0, width, NR):
                sums += load_part(x + i, ROW, width - i, pivot) - pivot
        job.statistics[2 * row] = pivot + lane_sum(sums) * share
    for row in range(first, end):
        x, mean, squares = job.x + row * width, job.statistics[2 * row], full(0.0, ROW)
        for i in range(0, width, NR):
            centred = load_part(x + i, ROW, width - i, mean) - mean
            squares += centred * centred
        job.statistics[2 * row + 1] = np.float32(1) / math.sqrt(lane_sum(squares) * share + job.eps)
    for row in range(first, end):
        mean, inverse = job.statistics[2 * row], job.statistics[2 * row + 1]
        for i in range(0, width, NR):
            at, count = row * width + i, width - i
            normal = (load_part(job.x + at, ROW, count) - mean) * inverse
            scaled = normal * load_part(job.weight + i, ROW, count)
            if job.bias:
                scaled += load_part(job.bias + i, ROW, count)
            store_part(job.out + at, scaled, count)


def layer_norm(x: Buffer, norm: Norm, out: Buffer, statistics: Buffer) -> None:
    (rows, width), bias = x.shape, norm.bias and norm.bias.data
    task_rows = rows_per_task(4 * width)  # they stay in L1 between the steps
    job = NormJob(x, norm.weight.data, bias, out, statistics, norm.eps, norm.centred, rows, width, task_rows)
    _normalise(job, ceil_div(rows, task_rows))


class NormBackwardJob(NamedTuple):
    dy: Floats
    x: Floats
    weight: Floats
    statistics: Floats
    dx: Floats
    residual: Floats
    partials: Floats  # [2, tasks, pitch]: each task's share of the weight's gradient and of the bias's
    centring: float  # 1 for LayerNorm, 0 for RMSNorm
    tasks: int
    rows: int
    width: int
    pitch: int
    task_rows: int


@Kernel
def _normalise_backward(job: NormBackwardJob, task: int, scratch: Floats) -> None:
    width, share = job.width, np.float32(1 / job.width)
    dweight = job.partials + task * job.pitch
    dbias = dweight + job.tasks * job.pitch
    clear(dweight, job.tasks * job.pitch, 2, job.pitch)
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        mean, inverse = job.statistics[2 * row], job.statistics[2 * row + 1]
        sums = moments = full(0.0, ROW)
        for i in range(0, width, NR):
            at, count = row * width + i, width - i
            dy = load_part(job.dy + at, ROW, count)
            normal = (load_part(job.x + at, ROW, count, mean) - mean) * inverse
            store(dweight + i, load(dweight + i, ROW) + dy * normal)
            store(dbias + i, load(dbias + i, ROW) + dy)
            dnormal = dy * load_part(job.weight + i, ROW, count)
            sums += dnormal
            moments += dnormal * normal
        level, tilt = lane_sum(sums) * share * job.centring, lane_sum(moments) * share
        for i in range(0, width, NR):
            at, count = row * width + i, width - i
            normal = (load_part(job.x + at, ROW, count) - mean) * inverse
            dnormal = load_part(job.dy + at, ROW, count) * load_part(job.weight + i, ROW, count)
            dx = (dnormal - level - normal * tilt) * inverse
            if job.residual:
                dx += load_part(job.residual + at, ROW, count)
            store_part(job.dx + at, dx, count)


def layer_norm_backward(
    dy: Buffer, x: Buffer, norm: Norm, statistics: Buffer, dx: Buffer, residual: Buffer | None
) -> None:
    rows, width = x.shape
    task_rows, pitch = max(32, rows_per_task(width)), ceil_div(width, NR) * NR
    tasks = ceil_div(rows, task_rows)
    partials, centring = empty((2, tasks, pitch)), float(norm.centred)
    job = NormBackwardJob(
        dy,
        x,
        norm.weight.data,
        statistics,
        dx,
        residual,
        partials,
        centring,
        tasks,
        rows,
        width,
        pitch,
        task_rows,
    )
    _normalise_backward(job, tasks)
    for parameter, parts in zip((norm.weight, norm.bias), partials, strict=True):
        if tasks and parameter is not None and parameter.grad is not None:
            add_partials(parts, parameter.grad, parameter.grad)
