"""A weight in int8, cut into the panels that `quantised` reads, and kept until the weight changes."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.int8 import LEAST_STEP, OFFSET, QUADS, ROUNDER, VALUES, as_quads, strand_sums
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import Kernel, pieces
from numbaformer.kernels.cpu.pointer import Floats, Integers, as_integers, load_part, store
from numbaformer.kernels.cpu.target import COLUMNS
from numbaformer.kernels.cpu.tile import full, lane_maximum, maximum
from numbaformer.kernels.protocol import INT8_GROUP as GROUP
from numbaformer.kernels.protocol import INT8_LENGTH, INT8_LEVELS, Buffer, Weight


class QuantisedPanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Integers  # [outputs / COLUMNS, groups · QUADS, COLUMNS]
    scales: Floats  # [outputs / COLUMNS, COLUMNS]
    outputs: int
    inputs: int
    groups: int

    @property
    def lasts(self) -> bool:
        return True


@inline
def _finest_step(weights: Floats, count: int) -> Any:
    """That keeps every level within a byte and every strand within its length. NaN if a weight is."""
    peaks, longest = full(0.0, VALUES), np.float32(0)
    for i in range(0, count, GROUP):
        values = load_part(weights + i, VALUES, count - i)
        peaks, (even, odd) = maximum(abs(values), peaks), strand_sums(values * values)
        if math.isnan(even + odd):
            return np.float32(math.nan)
        longest = max(longest, even, odd)
    step = max(lane_maximum(peaks) / np.float32(INT8_LEVELS), math.sqrt(longest) / np.float32(INT8_LENGTH))
    return max(step, np.float32(LEAST_STEP))


@Kernel
def _quantise(job: QuantisedPanelsJob, task: int, scratch: Floats) -> None:
    panel, quads = job.panels + task * job.groups * QUADS * COLUMNS, as_integers(scratch)
    for column in range(COLUMNS):
        output = task * COLUMNS + column
        weights, count = job.weight + output * job.inputs, job.inputs if output < job.outputs else 0
        step = job.scales[output] = _finest_step(weights, count)
        for group in range(job.groups):
            values = load_part(weights + group * GROUP, VALUES, count - group * GROUP)
            store(quads + group * QUADS, as_quads(values / step + (ROUNDER + OFFSET)))
        for k in range(job.groups * QUADS):
            panel[k * COLUMNS + column] = quads[k]


def quantised_panels(weight: Weight) -> tuple[Buffer, Buffer]:
    """The panels, and each output's scale."""
    version, panels, scales = weight.forms.get("cpu int8", (None, None, None))
    if version != weight.version:
        outputs, inputs = weight.data.shape
        count, groups = pieces(outputs, COLUMNS), pieces(inputs, GROUP)
        panels, scales = aligned_zeros(count * groups * QUADS * COLUMNS), aligned_zeros(count * COLUMNS)
        _quantise(
            QuantisedPanelsJob(weight.data, panels, scales, outputs, inputs, groups), count, groups * QUADS
        )
        weight.forms["cpu int8"] = weight.version, panels, scales
    return panels, scales
