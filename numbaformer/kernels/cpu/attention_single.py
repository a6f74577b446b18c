"""Attention for one query a sequence, as in decoding. A head's features lie along the lanes."""

import math
from typing import NamedTuple

import numpy as np

from numbaformer.kernels.cpu.attention_blocks import LOWEST, AttentionJob, attention_job, exp, key_range
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import Kernel, pieces, rows_per_task
from numbaformer.kernels.cpu.moves import corner
from numbaformer.kernels.cpu.pointer import Floats, load, load_part, prefetch, store, store_part
from numbaformer.kernels.cpu.target import LANES
from numbaformer.kernels.cpu.tile import VECTOR, TileType, full, lane_sum
from numbaformer.kernels.protocol import Attention, Buffer

_FEATURES = 2 * LANES  # of a head, at a time
_PART = TileType(1, _FEATURES)
_KEYS_AHEAD = 64  # of the next sequence, that are fetched early


class SingleJob(NamedTuple):
    attention: AttentionJob
    heads: int  # of all the sequences
    task_heads: int

    def flop(self) -> float:
        return self.attention.flop()


@inline
def _row(job: AttentionJob, key: int) -> int:
    row: int = job.key_rows[key] if job.key_rows else key
    return row


@inline
def _prefetch_head(job: AttentionJob, sequence: int, head: int) -> None:
    """A cache's rows lie far apart, where the processor cannot guess them."""
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    begin, end = key_range(job, key_length - 1, 1, key_length)
    first = head // job.group * job.head_size
    for key in range(key_row + begin, key_row + min(end, begin + _KEYS_AHEAD)):
        row = _row(job, key)
        for column in range(first, first + job.head_size, _FEATURES):
            prefetch(corner(job.keys, row, column), _PART)
            prefetch(corner(job.values, row, column), _PART)


@inline
def _attend_head(job: AttentionJob, sequence: int, head: int, scratch: Floats) -> None:
    size, bias, row = job.head_size, job.bias, job.query_spans[2 * sequence]
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    begin, end = key_range(job, key_length - 1, 1, key_length)
    count, slot, key_column = max(0, end - begin), row * job.heads + head, head // job.group * size
    query, weights = scratch, scratch + (job.pitch + LANES)

    for i in range(0, size, _FEATURES):
        store(query + i, load_part(corner(job.queries, row, head * size + i), _PART, size - i) * job.scale)
    peak = np.float32(LOWEST)
    for j in range(count):
        place, products = _row(job, key_row + begin + j), full(0.0, _PART)
        key, value = corner(job.keys, place, key_column), corner(job.values, place, key_column)
        for i in range(0, size, _FEATURES):
            products += load(query + i, _PART) * load_part(key + i, _PART, size - i)
            prefetch(value + i, _PART)
        score = lane_sum(products)
        if bias.data:
            score += bias.data[
                sequence * bias.per_sequence + head * bias.per_head + (begin + j) * bias.per_key
            ]
        weights[j] = score
        peak = score if score > peak else peak

    totals = full(0.0, VECTOR)
    for j in range(0, count, LANES):
        weight = exp(load_part(weights + j, VECTOR, count - j, -math.inf) - peak)
        store(weights + j, weight)
        totals += weight
    total = lane_sum(totals)
    job.log_sum_exp[slot] = peak + math.log(total) if total != 0 else total

    for i in range(0, size, _FEATURES):
        sums = full(0.0, _PART)
        for j in range(count):
            value = corner(job.values, _row(job, key_row + begin + j), key_column + i)
            sums += load_part(value, _PART, size - i) * weights[j]
        store_part(corner(job.out, row, head * size + i), sums / total if total != 0 else sums, size - i)


@Kernel
def _attend_once(job: SingleJob, task: int, scratch: Floats) -> None:
    for index in range(task * job.task_heads, min((task + 1) * job.task_heads, job.heads)):
        sequence, head = divmod(index, job.attention.heads)
        if index + job.attention.heads < job.heads:
            _prefetch_head(job.attention, sequence + 1, head)
        if job.attention.query_spans[2 * sequence + 1]:
            _attend_head(job.attention, sequence, head, scratch)


def attend_once(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job, longest = attention_job(problem, out, log_sum_exp), problem.key_spans.longest
    heads, task_heads = len(job.query_spans) * job.heads, rows_per_task(4 * job.pitch * longest)
    _attend_once(
        SingleJob(job, heads, task_heads), pieces(heads, task_heads), job.pitch + 2 * LANES + longest
    )
