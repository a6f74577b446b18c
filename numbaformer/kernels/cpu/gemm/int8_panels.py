"""A weight in int8, cut into the panels that `int8` reads."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.int8 import (
    LEAST_STEP,
    OFFSET,
    QUADS,
    ROUNDER,
    VALUES,
    as_quads,
    strand_sums,
)
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_integers, load_part, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import full, lane_maximum, maximum
from numbaformer.kernels.protocol import INT8_GROUP as GROUP
from numbaformer.kernels.protocol import INT8_LENGTH, INT8_LEVELS, Buffer


class Int8PanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Integers  # [outputs / nr, groups · QUADS, nr]
    scales: Floats  # [outputs / nr, nr]
    nr: int
    outputs: int
    inputs: int
    groups: int


@inline
def _finest_step(weights: Floats, count: int) -> Any:
    """The scale that keeps each level in a byte, and each 16-bit sum in range. NaN if a weight is."""
    maxima, longest = full(0.0, VALUES), np.float32(0)
    for i in range(0, count, GROUP):
        values = load_part(weights + i, VALUES, count - i)
        maxima, (even, odd) = maximum(abs(values), maxima), strand_sums(values * values)
        if math.isnan(even + odd):
            return np.float32(math.nan)
        longest = max(longest, even, odd)
    step = max(lane_maximum(maxima) / np.float32(INT8_LEVELS), math.sqrt(longest) / np.float32(INT8_LENGTH))
    return max(step, np.float32(LEAST_STEP))


@Kernel
def _quantise(job: Int8PanelsJob, task: int, scratch: Floats) -> None:
    nr, quads = job.nr, as_integers(scratch)
    for output in range(task * NR, min((task + 1) * NR, round_up(job.outputs, nr))):
        words = job.panels + (output // nr * job.groups * QUADS * nr + output % nr)
        weights, count = job.weight + output * job.inputs, job.inputs if output < job.outputs else 0
        step = job.scales[output] = _finest_step(weights, count)
        for group in range(job.groups):
            values = load_part(weights + group * GROUP, VALUES, count - group * GROUP)
            store(quads + group * QUADS, as_quads(values / step + (ROUNDER + OFFSET)))
        for k in range(job.groups * QUADS):
            words[k * nr] = quads[k]


def pack_int8(nr: int, weight: Buffer, outdated: Packed | None) -> Packed:
    """With an `nr` of 1 the panels are plain rows."""
    outputs, inputs = weight.shape
    count, groups = ceil_div(outputs, nr), ceil_div(inputs, GROUP)
    packed = outdated or Packed(
        aligned_zeros(count * groups * QUADS * nr).reshape(count, -1, nr), aligned_zeros(count * nr)
    )
    job = Int8PanelsJob(weight, *packed, nr, outputs, inputs, groups)
    _quantise(job, ceil_div(outputs, NR), groups * QUADS)
    return packed
