"""The KV cache in 16 bits, for models whose weights are quantised.

A slot holds the keys of its heads, then their values, and then a float32 scale for each of those. A head is
cut into groups of 32 features, and word j of a group pairs features j and 16 + j. The scale gives each head a
fixed length, so no range is assumed, and a feature's error is always the same small fraction of that length.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels.cpu.attention.blocks import AttentionJob
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner, matrix
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int8 import LEAST_STEP
from numbaformer.kernels.cpu.simd.int16 import UNPACKED_STEP, paired, unpacked
from numbaformer.kernels.cpu.simd.pointer import (
    Floats,
    Integers,
    as_integers,
    load,
    load_part,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import TileType, full, lane_sum
from numbaformer.kernels.protocol import INT16_LENGTH, Attention, Buffer, Columns

GROUP = 32  # features
GROUP_WORDS = GROUP // 2
WORDS = TileType(1, GROUP_WORDS)


def words_of(head_size: int) -> int:
    return ceil_div(head_size, GROUP) * GROUP_WORDS


@subroutine
def round_head(features: Floats, size: int, words: Integers) -> Any:
    """Scale a head to INT16_LENGTH, and round it. Gives what a step of the result stands for."""
    squares = full(0.0, WORDS)
    for i in range(0, size, GROUP_WORDS):
        part = load_part(features + i, WORDS, size - i)
        squares += part * part
    step = (math.sqrt(lane_sum(squares)) + np.float32(LEAST_STEP)) / np.float32(INT16_LENGTH)
    factor = np.float32(1) / step
    for i in range(0, size, GROUP):
        lower = load_part(features + i, WORDS, size - i)
        upper = load_part(features + (i + GROUP_WORDS), WORDS, size - i - GROUP_WORDS)
        store(words + i // 2, paired(lower * factor, upper * factor))
    return step


class SlotsJob(NamedTuple):
    pairs: Matrix  # float32: keys, then values
    cache: Matrix
    slots: Integers  # for each row of the pairs
    rows: int
    key_heads: int
    head_size: int
    words: int  # of a head
    task_rows: int


@inline
def _scales(job: SlotsJob, slot: Floats) -> Floats:
    return slot + 2 * job.key_heads * job.words


@Kernel
def _store(job: SlotsJob, task: int, scratch: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        slot = corner(job.cache, job.slots[row], 0)
        for head in range(2 * job.key_heads):
            features = corner(job.pairs, row, head * job.head_size)
            words = as_integers(slot + head * job.words)
            _scales(job, slot)[head] = round_head(features, job.head_size, words)


@Kernel
def _fetch(job: SlotsJob, task: int, scratch: Floats) -> None:
    size = job.head_size
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        slot = corner(job.cache, job.slots[row], 0)
        for head in range(2 * job.key_heads):
            step = _scales(job, slot)[head] * np.float32(1 / UNPACKED_STEP)
            features, words = corner(job.pairs, row, head * size), as_integers(slot + head * job.words)
            for i in range(0, size, GROUP):
                store_part(features + i, unpacked(load(words + i // 2, WORDS)) * step, size - i)


def _launch(kernel: Kernel[SlotsJob], pairs: Columns, head_size: int, cache: Buffer, slots: Buffer) -> None:
    rows, key_heads, task_rows = len(slots), pairs.width // (2 * head_size), rows_per_task(pairs.width)
    sizes = rows, key_heads, head_size, words_of(head_size), task_rows
    kernel(SlotsJob(matrix(pairs), matrix(Columns.of(cache)), slots, *sizes), ceil_div(rows, task_rows))


def locate_values(job: AttentionJob) -> AttentionJob:
    """A problem's columns count features, and a kernel's count words. The scales follow the values."""
    start = job.heads // job.group * words_of(job.head_size)
    return job._replace(values=job.values._replace(start=start))


class Int16Slots:
    def width(self, key_heads: int, head_size: int) -> int:
        """In whole vectors, so that none straddles two cache lines."""
        return 2 * key_heads * words_of(head_size) + ceil_div(2 * key_heads, LANES) * LANES

    def store(self, pairs: Columns, head_size: int, cache: Buffer, slots: Buffer) -> None:
        _launch(_store, pairs, head_size, cache, slots)


def in_float32(problem: Attention) -> Attention:
    """The same problem, with a float32 copy of the keys and values in the order of its `key_rows`."""
    width = problem.keys.width
    slots: Buffer = problem.key_rows
    pairs = empty((len(slots), 2 * width))
    _launch(_fetch, Columns.of(pairs), problem.head_size, problem.keys.buffer, slots)
    keys, values = Columns(pairs, 0, width), Columns(pairs, width, width)
    return problem._replace(keys=keys, values=values, key_rows=None, is_int16=False)
