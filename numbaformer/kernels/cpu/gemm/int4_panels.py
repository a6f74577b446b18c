"""A weight in int4, cut into the panels that `int4` reads.

Down a panel, every four groups have one word of their four factors and then their octets. An octet is a word
of eight weights: four in its bytes' lower halves, and the next four in the upper halves.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.int8 import LEAST_STEP, ROUNDER, VALUES, as_quads
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_integers, load_part, store
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import Tile, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import INT4_LEVELS, INT4_RANGE, INT4_TARGETS, INT8_LEVELS, Buffer
from numbaformer.kernels.protocol import INT8_GROUP as GROUP

OCTETS = GROUP // 8  # of a group
LEVELS, _TARGETS = (np.array(table, np.float32) for table in (INT4_LEVELS, INT4_TARGETS))
_LEVEL_COUNT, _TARGET_COUNT = len(LEVELS), len(_TARGETS)


def count_words(groups: int) -> int:
    return groups * OCTETS + (groups + 3) // 4


words_of = inline(count_words)


@inline
def factor_at(group: int) -> int:
    return (group >> 2) * (4 * OCTETS + 1)


@inline
def factor_shift(group: int) -> int:
    """To the left, which makes the group's byte the word's highest."""
    return 24 - 8 * (group & 3)


@inline
def octets_at(group: int) -> int:
    return group * OCTETS + (group >> 2) + 1


class Int4PanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Integers  # [outputs / NR, words, NR]
    scales: Floats  # [outputs / NR, NR]
    levels: Floats
    targets: Floats
    outputs: int
    inputs: int
    groups: int


@inline
def _scale(weights: Floats, count: int) -> Any:
    """NaN unless every weight is finite."""
    maxima = zeros = full(0.0, VALUES)
    for i in range(0, count, GROUP):
        values = load_part(weights + i, VALUES, count - i)
        maxima, zeros = maximum(abs(values), maxima), zeros + values * 0.0
    return max(lane_maximum(maxima) / np.float32(INT4_RANGE), np.float32(LEAST_STEP)) + lane_sum(zeros)


@inline
def _nearest(levels: Floats, values: Tile) -> tuple[Tile, Tile]:
    """Each value's nearest level, and that level's index."""
    nearest, indices = full(levels[0], VALUES), full(0.0, VALUES)
    for i in range(1, _LEVEL_COUNT):
        is_past = values > (levels[i - 1] + levels[i]) * np.float32(0.5)
        nearest, indices = maths.where(is_past, levels[i], nearest), maths.where(is_past, i, indices)
    return nearest, indices


@inline
def _best_factor(job: Int4PanelsJob, values: Tile) -> Any:
    """Of those that bring the largest value to a target, the one with the least squared error."""
    highest, lowest = lane_maximum(values), -lane_maximum(0.0 - values)
    largest, limit = highest if highest > -lowest else lowest, np.float32(INT8_LEVELS)
    best, least = np.float32(0), np.float32(math.inf)
    for i in range(_TARGET_COUNT):
        factor = max(-limit, min(limit, np.rint(largest / job.targets[i])))
        errors = _nearest(job.levels, values * (np.float32(1) / factor))[0] * factor - values
        error = lane_sum(errors * errors)
        if error < least:
            best, least = factor, error
    return best


@Kernel
def _quantise(job: Int4PanelsJob, task: int, scratch: Floats) -> None:
    quads = as_integers(scratch)
    for output in range(task * NR, (task + 1) * NR):
        words = job.panels + (task * words_of(job.groups) * NR + output % NR)
        weights, count = job.weight + output * job.inputs, job.inputs if output < job.outputs else 0
        scale = job.scales[output] = _scale(weights, count)
        for group in range(job.groups):
            values = load_part(weights + group * GROUP, VALUES, count - group * GROUP) / scale
            factor, at = _best_factor(job, values), factor_at(group) * NR
            words[at] = (words[at] if group & 3 else 0) | (int(factor) & 0xFF) << 8 * (group & 3)
            store(quads, as_quads(_nearest(job.levels, values * (np.float32(1) / factor))[1] + ROUNDER))
            for p in range(OCTETS):
                words[(octets_at(group) + p) * NR] = quads[2 * p] | quads[2 * p + 1] << 4


def pack_int4(weight: Buffer, outdated: Packed | None) -> Packed:
    outputs, inputs = weight.shape
    count, groups = ceil_div(outputs, NR), ceil_div(inputs, GROUP)
    packed = outdated or Packed(
        aligned_zeros(count * count_words(groups) * NR).reshape(count, -1, NR), aligned_zeros(count * NR)
    )
    _quantise(Int4PanelsJob(weight, *packed, LEVELS, _TARGETS, outputs, inputs, groups), count, GROUP)
    return packed


@inline
def int4_weight(levels: Floats, words: Integers, p: int) -> Any:
    """Weight `p` of the output whose words these are, over that output's scale."""
    group = p // GROUP
    byte = words[factor_at(group) * NR] >> 8 * (group & 3) & 0xFF
    index = words[(octets_at(group) + p % GROUP // 8) * NR] >> 8 * (p & 3) + (p & 4) & 0xF
    return levels[index] * np.float32((byte ^ 0x80) - 0x80)
