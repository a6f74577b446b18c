"""Attention for one query a sequence, as in decoding. A head's features lie along the lanes."""

import math
from typing import NamedTuple

from numbaformer.kernels.cpu.attention_blocks import LOWEST, AttentionJob, attention_job, exp, key_range
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import TEAM, Kernel, pieces, rows_per_task
from numbaformer.kernels.cpu.moves import corner, round_up
from numbaformer.kernels.cpu.pointer import (
    Floats,
    Integers,
    as_integers,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.target import LANES
from numbaformer.kernels.cpu.tile import VECTOR, TileType, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import Attention, Buffer

_FEATURES = min(32, 4 * LANES)  # of a head, at a time
_PART = TileType(1, _FEATURES)
_THREAD_TASKS = 8  # where there are so many sequences, a task takes whole ones
_KEYS_AHEAD = 64  # of the next sequence, that are fetched early


class SingleJob(NamedTuple):
    attention: AttentionJob
    heads: int  # of all the sequences
    task_heads: int
    room: int  # in scratch memory, for a head's scores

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
def _prefetch_keys(job: AttentionJob, sequence: int, rows: Integers, count: int) -> None:
    """A cache's rows lie far apart, where the processor cannot guess them. Beams share many with `rows`."""
    key_row, begin, seen = _seen(job, sequence)
    for j in range(min(seen, _KEYS_AHEAD)):
        row = _row(job, key_row + begin + j)
        if j >= count or row != rows[j]:
            for column in range(0, job.heads // job.group * job.head_size, _FEATURES):
                prefetch(corner(job.keys, row, column), _PART)


@inline
def _score(
    job: AttentionJob, sequence: int, head: int, begin: int, count: int, rows: Integers, scores: Floats
) -> None:
    size, bias, row = job.head_size, job.bias, job.query_spans[2 * sequence]
    for i in range(0, size, _FEATURES):
        query = load_part(corner(job.queries, row, head * size + i), _PART, size - i) * job.scale
        column = head // job.group * size + i
        for j in range(count):
            score = lane_sum(query * load_part(corner(job.keys, rows[j], column), _PART, size - i))
            scores[j] = score + scores[j] if i else score
            prefetch(corner(job.values, rows[j], column), _PART)
    if bias.data:
        own = bias.data + (sequence * bias.per_sequence + head * bias.per_head + begin * bias.per_key)
        for j in range(count):
            scores[j] += own[j * bias.per_key]
    store(scores + count, full(-math.inf, VECTOR))


@inline
def _exponentiate(scores: Floats, count: int) -> tuple[float, float]:
    """Turn scores into weights, relative to the highest. Gives that score, and the weights' total."""
    peaks, totals = full(LOWEST, VECTOR), full(0.0, VECTOR)
    for j in range(0, count, LANES):
        peaks = maximum(load(scores + j, VECTOR), peaks)
    peak = lane_maximum(peaks)
    for j in range(0, count, LANES):
        weights = exp(load(scores + j, VECTOR) - peak)
        store(scores + j, weights)
        totals += weights
    return peak, lane_sum(totals)


@inline
def _mix(
    job: AttentionJob, row: int, head: int, count: int, rows: Integers, weights: Floats, total: float
) -> None:
    size = job.head_size
    for i in range(0, size, _FEATURES):
        sums, column = full(0.0, _PART), head // job.group * size + i
        for j in range(count):
            sums += load_part(corner(job.values, rows[j], column), _PART, size - i) * weights[j]
        store_part(corner(job.out, row, head * size + i), sums / total if total != 0 else sums, size - i)


@Kernel
def _attend_once(job: SingleJob, task: int, scratch: Floats) -> None:
    """Each stage goes through all of a sequence's heads, so that their waits overlap."""
    attention, first, room = job.attention, task * job.task_heads, job.room
    heads, end = attention.heads, min(first + job.task_heads, job.heads)
    rows, peaks, totals = as_integers(scratch), scratch + room, scratch + (room + heads)
    scores = scratch + round_up(room + 2 * heads, LANES)
    for sequence in range(first // heads, (end - 1) // heads + 1):
        if not attention.query_spans[2 * sequence + 1]:
            continue
        (begin, count), row = _find_rows(attention, sequence, rows), attention.query_spans[2 * sequence]
        if (sequence + 1) * heads < job.heads:
            _prefetch_keys(attention, sequence + 1, rows, count)
        own = range(max(0, first - sequence * heads), min(heads, end - sequence * heads))
        for head in own:
            _score(attention, sequence, head, begin, count, rows, scores + head * room)
        for head in own:
            peaks[head], totals[head] = _exponentiate(scores + head * room, count)
        for head in own:
            _mix(attention, row, head, count, rows, scores + head * room, totals[head])
        for head in own:
            total = totals[head]
            attention.log_sum_exp[row * heads + head] = peaks[head] + math.log(total) if total != 0 else total


def attend_once(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job, longest = attention_job(problem, out, log_sum_exp), problem.key_spans.longest
    heads, task_heads = len(job.query_spans) * job.heads, rows_per_task(4 * job.pitch * longest)
    if (sequences := len(job.query_spans) // (_THREAD_TASKS * TEAM.size)) > 0:
        task_heads = sequences * job.heads
    room = (pieces(longest, LANES) + 1) * LANES
    scratch = (job.heads + 1) * room + 2 * job.heads + LANES
    _attend_once(SingleJob(job, heads, task_heads, room), pieces(heads, task_heads), scratch)
