"""Attention for one query a sequence, as in decoding. A head's features lie along the lanes."""

import math

import numpy as np

from numbaformer.kernels.cpu.attention_blocks import LOWEST, AttentionJob, attention_job, exp, key_range
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import Kernel
from numbaformer.kernels.cpu.moves import corner
from numbaformer.kernels.cpu.pointer import Floats, load, load_part, store, store_part
from numbaformer.kernels.cpu.target import LANES
from numbaformer.kernels.cpu.tile import VECTOR, full, lane_sum
from numbaformer.kernels.protocol import Attention, Buffer


@inline
def _row(job: AttentionJob, key: int) -> int:
    row: int = job.key_rows[key] if job.key_rows else key
    return row


@Kernel
def _attend_once(job: AttentionJob, task: int, scratch: Floats) -> None:
    sequence, head = divmod(task, job.heads)
    if job.query_spans[2 * sequence + 1] == 0:
        return
    size, bias, row = job.head_size, job.bias, job.query_spans[2 * sequence]
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    begin, end = key_range(job, key_length - 1, 1, key_length)
    count, slot, key_column = max(0, end - begin), row * job.heads + head, head // job.group * size
    query, weights = scratch, scratch + job.pitch

    for i in range(0, size, LANES):
        store(query + i, load_part(corner(job.queries, row, head * size + i), VECTOR, size - i) * job.scale)
    peak = np.float32(LOWEST)
    for j in range(count):
        key, products = corner(job.keys, _row(job, key_row + begin + j), key_column), full(0.0, VECTOR)
        for i in range(0, size, LANES):
            products += load(query + i, VECTOR) * load_part(key + i, VECTOR, size - i)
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

    for i in range(0, size, LANES):
        sums = full(0.0, VECTOR)
        for j in range(count):
            value = corner(job.values, _row(job, key_row + begin + j), key_column + i)
            sums += load_part(value, VECTOR, size - i) * weights[j]
        store_part(corner(job.out, row, head * size + i), sums / total if total != 0 else sums, size - i)


def attend_once(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job = attention_job(problem, out, log_sum_exp)
    _attend_once(job, len(job.query_spans) * job.heads, job.pitch + problem.key_spans.longest)
