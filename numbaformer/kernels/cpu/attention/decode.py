"""Attention for one query a sequence, as in decoding. A head's features lie along the lanes."""

import math
from typing import NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention.blocks import (
    LOG2_E,
    LOWEST,
    AttentionJob,
    Bias,
    attention_job,
    bias_offset,
    key_range,
)
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.blocks import corner, round_up
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import (
    Floats,
    Integers,
    as_integers,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR, TileType, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import Attention, Buffer

_FEATURES = min(32, 4 * LANES)  # of a head, at a time
_PART = TileType(1, _FEATURES)
_THREAD_TASKS = 8  # where there are so many sequences, a task takes whole ones
_KEYS_AHEAD = 64  # of the next sequence, that are fetched early
_TASK_KEYS = 1 << 17  # features. With their values they stay in L2


class SingleJob(NamedTuple):
    attention: AttentionJob
    heads: int  # of all the sequences
    task_heads: int
    room: int  # in scratch memory, for a head's scores
    key_width: int

    def flop(self) -> float:
        return self.attention.flop()


@inline
def _row(job: AttentionJob, key: int) -> int:
    row: int = job.key_rows[key] if job.key_rows else key
    return row


@inline
def _seen(job: AttentionJob, sequence: int) -> tuple[int, int, int]:
    """Where a sequence's keys start, the position of the first that its query sees, and how many it sees."""
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    begin, end = key_range(job, key_length - 1, 1, key_length)
    return key_row, begin, max(0, end - begin)


@inline
def _find_rows(job: AttentionJob, sequence: int, rows: Integers) -> tuple[int, int]:
    """List the rows of the keys that a sequence's query sees. Gives their first position and their count."""
    key_row, begin, seen = _seen(job, sequence)
    for j in range(seen):
        rows[j] = _row(job, key_row + begin + j)
    return begin, seen


@inline
def _prefetch_key(job: AttentionJob, row: int, begin: int, end: int) -> None:
    """A KV cache's slots are scattered, so the hardware prefetcher cannot follow them."""
    for column in range(begin, end, _FEATURES):
        prefetch(corner(job.keys, row, column), _PART)


@inline
def _prefetch_keys(job: AttentionJob, sequence: int, width: int, rows: Integers, count: int) -> None:
    """It skips the keys that are also in `rows`: beams share many, and those have just been read."""
    key_row, begin, seen = _seen(job, sequence)
    for j in range(min(seen, _KEYS_AHEAD)):
        row = _row(job, key_row + begin + j)
        if j >= count or row != rows[j]:
            _prefetch_key(job, row, 0, width)


@inline
def _score(job: AttentionJob, query: Floats, column: int, count: int, rows: Integers, scores: Floats) -> None:
    size = job.head_size
    for i in range(0, size, _FEATURES):
        part = load_part(query + i, _PART, size - i) * (job.scale * LOG2_E)
        for j in range(count):
            score = lane_sum(part * load_part(corner(job.keys, rows[j], column + i), _PART, size - i))
            scores[j] = score + scores[j] if i else score
            prefetch(corner(job.values, rows[j], column + i), _PART)
    store(scores + count, full(-math.inf, VECTOR))


@inline
def _add_bias(bias: Bias, sequence: int, head: int, begin: int, count: int, scores: Floats) -> None:
    """The query stands at the last key."""
    own = bias.data + bias_offset(bias, sequence, head, 0, begin + count - 1, begin)
    for j in range(count):
        scores[j] += own[j * bias.per_key] * LOG2_E


@inline
def _exponentiate(scores: Floats, count: int) -> tuple[float, float]:
    """Turn scores into weights, relative to the highest. Gives that score, and the weights' total."""
    running_max, running_sum = full(LOWEST, VECTOR), full(0.0, VECTOR)
    for j in range(0, count, LANES):
        running_max = maximum(load(scores + j, VECTOR), running_max)
    peak = lane_maximum(running_max)
    for j in range(0, count, LANES):
        weights = maths.exp2(load(scores + j, VECTOR) - peak)
        store(scores + j, weights)
        running_sum += weights
    return peak, lane_sum(running_sum)


@inline
def _mix(
    job: AttentionJob, out: Floats, column: int, count: int, rows: Integers, weights: Floats, total: float
) -> None:
    size, share = job.head_size, np.float32(1) / total if total != 0 else total
    for i in range(0, size, _FEATURES):
        sums = full(0.0, _PART)
        for j in range(count):
            sums += load_part(corner(job.values, rows[j], column + i), _PART, size - i) * weights[j]
        store_part(out + i, sums * share, size - i)


@Kernel
def _attend_once(job: SingleJob, task: int, scratch: Floats) -> None:
    """Each stage goes through all of a sequence's heads, so that their waits overlap."""
    attention, first, room = job.attention, task * job.task_heads, job.room
    heads, size, end = attention.heads, attention.head_size, min(first + job.task_heads, job.heads)
    rows, running_max, running_sum = as_integers(scratch), scratch + room, scratch + (room + heads)
    columns, scores = rows + (room + 2 * heads), scratch + round_up(room + 3 * heads, LANES)
    for head in range(heads):
        columns[head] = head // attention.group * size  # of its keys and values
    for sequence in range(first // heads, (end - 1) // heads + 1):
        if not attention.query_spans[2 * sequence + 1]:
            continue
        (begin, count), row = _find_rows(attention, sequence, rows), attention.query_spans[2 * sequence]
        low, high = max(0, first - sequence * heads), min(heads, end - sequence * heads)
        if sequence * heads <= first:  # no earlier sequence has fetched them
            for j in range(count):
                _prefetch_key(attention, rows[j], columns[low], columns[high - 1] + size)
        if (sequence + 1) * heads < end:
            _prefetch_keys(attention, sequence + 1, job.key_width, rows, count)
        for head in range(low, high):
            query = corner(attention.queries, row, head * size)
            _score(attention, query, columns[head], count, rows, scores + head * room)
            if attention.bias.data:
                _add_bias(attention.bias, sequence, head, begin, count, scores + head * room)
        for head in range(low, high):
            running_max[head], running_sum[head] = _exponentiate(scores + head * room, count)
        for head in range(low, high):
            out = corner(attention.out, row, head * size)
            _mix(attention, out, columns[head], count, rows, scores + head * room, running_sum[head])
        for head in range(low, high if attention.log_sum_exp else low):
            total = running_sum[head]
            attention.log_sum_exp[row * heads + head] = (
                running_max[head] + math.log(total) * LOG2_E if total != 0 else total
            )


def attend_once(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job, longest = attention_job(problem, out, log_sum_exp), problem.key_spans.longest
    heads, features = len(job.query_spans) * job.heads, job.pitch * max(1, longest)
    task_heads = max(rows_per_task(4 * features), min(ceil_div(heads, THREADS.size), _TASK_KEYS // features))
    if (sequences := len(job.query_spans) // (_THREAD_TASKS * THREADS.size)) > 0:
        task_heads = sequences * job.heads
    room = (ceil_div(longest, LANES) + 1) * LANES
    scratch = (job.heads + 1) * room + 3 * job.heads + LANES
    single = SingleJob(job, heads, task_heads, room, problem.keys.width)
    _attend_once(single, ceil_div(heads, task_heads), scratch)
