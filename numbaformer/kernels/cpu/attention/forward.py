"""Attention's forward pass, with an online softmax, updated as each block of keys arrives."""

import math

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention.blocks import (
    KEYS,
    LOWEST,
    QUERIES,
    AttentionJob,
    attention_job,
    exp,
    key_range,
    prefetch_next,
    product,
    readable,
    restrict,
)
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd.blocks import copy_transposed, corner, round_up
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Bits, Floats, as_bits, load, store, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR, full, maximum
from numbaformer.kernels.protocol import Attention, Buffer


@inline
def _weigh(
    job: AttentionJob,
    scores: Floats,
    key: int,
    keys: int,
    running_max: Floats,
    running_sum: Floats,
    rescale: Floats,
    hashes: Bits,
) -> None:
    """Turn a vector of queries' scores into weights. Returns what rescales their running sums."""
    peak = before = load(running_max, VECTOR)
    for j in range(keys):
        peak = maximum(load(scores + j * QUERIES, VECTOR), peak)
    total, dropout = full(0.0, VECTOR), job.dropout
    for j in range(keys):
        weight = exp(load(scores + j * QUERIES, VECTOR) - peak)
        total += weight
        if dropout.keys:
            weight = maths.where(maths.keeps(load(hashes, VECTOR), key + j, dropout.threshold), weight, 0.0)
        store(scores + j * QUERIES, weight)
    factor = exp(before - peak)
    store(rescale, factor)
    store(running_max, peak)
    store(running_sum, load(running_sum, VECTOR) * factor + total)


@Kernel
def _attend(job: AttentionJob, task: int, scratch: Floats) -> None:
    """A chunk of the queries of one head of one sequence."""
    size, pitch, chunk = job.head_size, job.pitch, job.chunk
    sequence, head = divmod(task // job.chunks, job.heads)
    first = task % job.chunks * chunk
    first_row, length = job.query_spans[2 * sequence] + first, job.query_spans[2 * sequence + 1]
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    count, shift, key_column = min(chunk, length - first), key_length - length, head // job.group * size
    if count <= 0:
        return

    scores = scratch  # [KEYS, QUERIES]
    spare_keys = scores + KEYS * QUERIES  # [KEYS, pitch]
    spare_values = spare_keys + KEYS * pitch
    queries = spare_values + KEYS * pitch  # a block after another, each [pitch, QUERIES], scaled
    sums = queries + chunk * pitch  # [chunk, pitch]
    running_max = sums + chunk * pitch  # [chunk]
    running_sum = running_max + chunk
    rescale = running_sum + chunk
    hashes = as_bits(rescale + chunk)

    column, last, reused = head * size, head + 1 == job.heads, count > 2 * QUERIES
    source, stride = readable(job, job.queries, first_row, count, column, False, sums)
    for i in range(0, count, QUERIES):
        lanes = round_up(min(QUERIES, count - i), LANES)
        copy_transposed(
            source + i * stride, stride, lanes, pitch, job.scale, queries + i * pitch, QUERIES, scores
        )
    for i in range(0, count, LANES):
        store(running_max + i, full(LOWEST, VECTOR))
        store(running_sum + i, full(0.0, VECTOR))
    hash_rows(job.dropout, first_row, count, head, hashes)
    prefetch_next(job.queries, first_row, count, column, size, last)

    begin, end = key_range(job, first + shift, count, key_length)
    for start in range(begin, end, KEYS):
        row, rows = key_row + start, min(KEYS, end - start)
        keys, stride = readable(job, job.keys, row, rows, key_column, reused, spare_keys)
        values = readable(job, job.values, row, rows, key_column, reused, spare_values)
        for i in range(0, count, QUERIES):
            at, block = i * pitch, min(QUERIES, count - i)
            low, high = key_range(job, first + i + shift, block, start + rows)
            seen, begun = high - start, low < start
            if seen <= 0 or low >= high:
                continue
            shape = seen, round_up(block, LANES), size
            product((scores, QUERIES), False, shape, (keys, stride, 1), (queries + at, QUERIES))
            if i == 0:
                prefetch_next(job.keys, row, rows, key_column, size, last)
            restrict(job, scores, sequence, head, first + i, block, shift, start, seen)
            for j in range(i, i + block, LANES):
                _weigh(
                    job,
                    scores + (j - i),
                    start,
                    seen,
                    running_max + j,
                    running_sum + j,
                    rescale + j,
                    hashes + j,
                )
            if i == 0:
                prefetch_next(job.values, row, rows, key_column, size, last)
            if begun:
                for j in range(i, i + block):
                    for k in range(j * pitch, (j + 1) * pitch, LANES):
                        store(sums + k, load(sums + k, VECTOR) * rescale[j])
            product((sums + at, pitch), begun, (block, pitch, seen), (scores, 1, QUERIES), values)

    prefetch_next(job.out, first_row, count, column, size, last)
    for i in range(count):
        total, out = running_sum[i], corner(job.out, first_row + i, column)
        if job.log_sum_exp:
            job.log_sum_exp[(first_row + i) * job.heads + head] = (
                running_max[i] + math.log(total) if total != 0 else total
            )
        factor = job.dropout.scale / total
        for j in range(0, size, LANES):
            mean = load(sums + (i * pitch + j), VECTOR) * factor if total != 0 else full(0.0, VECTOR)
            store_part(out + j, mean, size - j)


def attention(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job, sequences = attention_job(problem, out, log_sum_exp), len(problem.query_spans.bounds)
    scratch = KEYS * (QUERIES + 2 * job.pitch) + job.chunk * (2 * job.pitch + 4)
    _attend(job, sequences * job.heads * job.chunks, scratch)
