"""Clipping and the AdamW update: one pass over the gradients for their norm, and one over everything."""

import math
from typing import NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.runtime.launch import GRAIN, THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.pointer import Floats, load, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, full, lane_sum
from numbaformer.kernels.protocol import AdamWStep, Buffer

# An unused row's moments decay for ever. They become 0 at this size, before arithmetic on them turns slow.
_VANISHING = 1e-35


class SquaresJob(NamedTuple):
    gradients: Floats
    partials: Floats
    size: int


@Kernel
def _sum_squares(job: SquaresJob, task: int, scratch: Floats) -> None:
    squares = full(0.0, ROW)
    for i in range(task * GRAIN, min((task + 1) * GRAIN, job.size), NR):
        gradient = load(job.gradients + i, ROW)
        squares += gradient * gradient
    job.partials[task] = lane_sum(squares)


class UpdateJob(NamedTuple):
    values: Floats
    gradients: Floats
    first_moments: Floats
    second_moments: Floats
    size: int
    decayed: int
    clip: float
    beta1: float
    rest1: float  # 1 - beta1, subtracted before rounding to float32
    beta2: float
    rest2: float
    step_size: float
    inverse_correction2: float
    eps: float
    retained: float  # what weight decay leaves


@Kernel
def _update(job: UpdateJob, task: int, scratch: Floats) -> None:
    for i in range(task * GRAIN, min((task + 1) * GRAIN, job.size), NR):
        gradient = load(job.gradients + i, ROW) * job.clip
        first = load(job.first_moments + i, ROW) * job.beta1 + gradient * job.rest1
        second = load(job.second_moments + i, ROW) * job.beta2 + gradient * gradient * job.rest2
        first = maths.where(abs(first) < _VANISHING, 0.0, first)
        second = maths.where(second < _VANISHING, 0.0, second)
        values = load(job.values + i, ROW)
        if i < job.decayed:
            values *= job.retained
        change = first * job.step_size / (math.sqrt(second * job.inverse_correction2) + job.eps)
        store(job.values + i, values - change)
        store(job.first_moments + i, first)
        store(job.second_moments + i, second)
        store(job.gradients + i, full(0.0, ROW))


def adamw(
    values: Buffer, gradients: Buffer, moments: tuple[Buffer, Buffer], step: AdamWStep, norm: Buffer
) -> None:
    tasks = ceil_div(values.size, GRAIN)
    partials = empty((tasks,))
    _sum_squares(SquaresJob(gradients, partials, values.size), tasks)
    THREADS.synchronise()
    norm[0] = length = math.sqrt(partials.sum(dtype=np.float64))
    if not math.isfinite(length):
        gradients.fill(0)
        return
    job = UpdateJob(
        values,
        gradients,
        *moments,
        size=values.size,
        decayed=step.decayed,
        clip=min(1.0, step.clip_norm / (length + 1e-6)),
        beta1=step.beta1,
        rest1=1 - step.beta1,
        beta2=step.beta2,
        rest2=1 - step.beta2,
        step_size=step.lr / step.correction1,
        inverse_correction2=1 / step.correction2,
        eps=step.eps,
        retained=1 - step.lr * step.weight_decay,
    )
    _update(job, tasks)
