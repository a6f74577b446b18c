"""Attention's forward pass, with an online softmax, updated as each block of keys arrives."""

import math
from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention.blocks import (
    KEYS,
    LOG2_E,
    LOWEST,
    QUERIES,
    AttentionJob,
    attention_job,
    heads_per_task,
    kept_pair,
    key_range,
    lay_across,
    log2,
    readable,
    restrict,
)
from numbaformer.kernels.cpu.attention.prefetching import (
    NO_ROWS,
    SHORT,
    next_keys_of,
    next_span,
    prefetch_block,
    prefetch_share,
)
from numbaformer.kernels.cpu.attention.product import Rows, Strided, product
from numbaformer.kernels.cpu.epilogue import DropoutJob, hash_rows
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.simd.blocks import clear, corner, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Bits, Floats, as_bits, load, store, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR, any_lane, full, maximum
from numbaformer.kernels.protocol import Attention, Buffer


class ForwardJob(NamedTuple):
    attention: AttentionJob
    task_heads: int

    def flop(self) -> float:
        return self.attention.flop()


class Softmax(NamedTuple):
    """For each query, the state of its online softmax."""

    peaks: Floats  # the highest score so far
    totals: Floats  # of the weights so far, relative to that
    factors: Floats  # what its sums must be multiplied by
    hashes: Bits  # where its dropout's draws start


@inline
def _weigh(dropout: DropoutJob, scores: Floats, key: int, keys: int, softmax: Softmax, query: int) -> bool:
    """Turn a vector of queries' scores into weights, two keys at a time. True if any has a new peak."""
    store(scores + keys * QUERIES, full(-math.inf, VECTOR))  # the partner of an odd last key
    peak = other_peak = before = load(softmax.peaks + query, VECTOR)
    for j in range(0, keys, 2):
        peak = maximum(load(scores + j * QUERIES, VECTOR), peak)
        other_peak = maximum(load(scores + (j + 1) * QUERIES, VECTOR), other_peak)
    peak = maximum(other_peak, peak)

    total, hashes = full(0.0, VECTOR), load(softmax.hashes + query, VECTOR)
    for j in range(0, keys, 2):
        at = scores + j * QUERIES
        even = maths.exp2(load(at, VECTOR) - peak)
        odd = maths.exp2(load(at + QUERIES, VECTOR) - peak)
        total += even + odd
        if dropout.keys:
            keeps_even, keeps_odd = kept_pair(dropout, hashes, key + j)
            even, odd = maths.where(keeps_even, even, 0.0), maths.where(keeps_odd, odd, 0.0)
        store(at, even)
        store(at + QUERIES, odd)

    factor = maths.exp2(before - peak)
    store(softmax.factors + query, factor)
    store(softmax.peaks + query, peak)
    store(softmax.totals + query, load(softmax.totals + query, VECTOR) * factor + total)
    has_new_peak: bool = any_lane(peak > before)
    return has_new_peak


@inline
def _finish(job: AttentionJob, softmax: Softmax, sums: Floats, first_row: int, count: int, head: int) -> None:
    """Divide each query's sums by its total weight, and keep its log-sum-exp."""
    for i in range(0, count, LANES):
        total = load(softmax.totals + i, VECTOR)
        total = maths.where(total <= 0.0, 1.0, total)  # a query that sees nothing has sums of 0
        store(softmax.factors + i, job.dropout.scale / total)
        if job.log_sum_exp:
            store(softmax.peaks + i, load(softmax.peaks + i, VECTOR) + log2(total))
    size = job.head_size
    for i in range(count):
        out, own = corner(job.out, first_row + i, head * size), sums + i * job.pitch
        factor = softmax.factors[i]
        for j in range(0, size, LANES):
            store_part(out + j, load(own + j, VECTOR) * factor, size - j)
        if job.log_sum_exp:
            job.log_sum_exp[(first_row + i) * job.heads + head] = softmax.peaks[i]


@subroutine
def _attend_chunk(job: AttentionJob, sequence: int, head: int, first: int, scratch: Floats) -> None:
    """A chunk of the queries of one head of one sequence."""
    size, pitch, chunk = job.head_size, job.pitch, job.chunk
    first_row, length = job.query_spans[2 * sequence] + first, job.query_spans[2 * sequence + 1]
    key_row, key_length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    count, shift = min(chunk, length - first), key_length - length
    column, key_column = head * size, head // job.group * size
    if count <= 0:
        return

    scores = Rows(scratch, QUERIES)  # [KEYS + 1, QUERIES]
    spare_keys = scratch + (KEYS + 1) * QUERIES  # [KEYS, pitch]
    spare_values = spare_keys + KEYS * pitch
    queries = spare_values + KEYS * pitch  # as `lay_across` leaves them
    sums = queries + chunk * pitch  # [chunk, pitch]
    peaks = sums + chunk * pitch
    softmax = Softmax(peaks, peaks + chunk, peaks + 2 * chunk, as_bits(peaks + 3 * chunk))

    # The prefetches are spread between the steps, since a burst of them would stall.
    next_queries = next_span(job, job.query_spans, sequence)
    next_keys = next_span(job, job.key_spans, sequence)
    prefetch_share(job.queries, next_queries, column, size)
    source = readable(job, job.queries, first_row, count, column, False, sums)
    lay_across(source, count, pitch, job.scale * LOG2_E, queries)
    for i in range(0, count, LANES):
        store(softmax.peaks + i, full(LOWEST, VECTOR))
        store(softmax.totals + i, full(0.0, VECTOR))
    hash_rows(job.dropout, first_row, count, head, softmax.hashes)

    begin, end = key_range(job, first + shift, count, key_length)
    reused = count > 4 * QUERIES
    for start in range(begin - begin % 2, end, KEYS):
        row, rows = key_row + start, min(KEYS, end - start)
        keys = readable(job, job.keys, row, rows, key_column, reused, spare_keys)
        values = readable(job, job.values, row, rows, key_column, reused, spare_values)
        next_key, next_column = next_keys_of(start, end, key_column, size)
        for i in range(0, count, QUERIES):
            if key_length > SHORT and i < KEYS:
                prefetch_block(job.keys, key_row + next_key + i, next_column, size)
                prefetch_block(job.values, key_row + next_key + i, next_column, size)
            if length > SHORT and start <= begin:
                prefetch_block(job.queries, first_row + i, column + size, size)
                prefetch_block(job.out, first_row + i, column, size)
            block = min(QUERIES, count - i)
            low, high = key_range(job, first + i + shift, block, start + rows)
            seen, begun = high - start, low < start
            if seen <= 0 or low >= high:
                continue
            across, lanes = Rows(queries + i * pitch, QUERIES), round_up(block, LANES)
            prefetch_share(job.keys, next_keys, key_column, size)
            product(scores, False, seen, lanes, size, Strided(keys.first, keys.stride, 1), across)
            restrict(job, scores, sequence, head, first + i, block, shift, start, seen)
            prefetch_share(job.values, next_keys, key_column, size)
            for j in range(i, i + block, LANES):
                if _weigh(job.dropout, scores.first + (j - i), start, seen, softmax, j) and begun:
                    for query in range(j, min(j + LANES, count)):
                        for k in range(query * pitch, (query + 1) * pitch, LANES):
                            store(sums + k, load(sums + k, VECTOR) * softmax.factors[query])
            prefetch_share(job.out, next_queries, column, size)
            weights = Strided(scores.first, 1, QUERIES)
            product(Rows(sums + i * pitch, pitch), begun, block, pitch, seen, weights, values)
            next_queries = next_keys = NO_ROWS

    for i in range(0, count, QUERIES):
        block = min(QUERIES, count - i)
        low, high = key_range(job, first + i + shift, block, key_length)
        if low >= high:
            clear(sums + i * pitch, pitch, block, pitch)
    _finish(job, softmax, sums, first_row, count, head)


@Kernel
def _attend(job: ForwardJob, task: int, scratch: Floats) -> None:
    attention = job.attention
    part, chunk = divmod(task, attention.chunks)
    first = part * job.task_heads
    for index in range(first, min(first + job.task_heads, attention.sequences * attention.heads)):
        sequence, head = divmod(index, attention.heads)
        _attend_chunk(attention, sequence, head, chunk * attention.chunk, scratch)


def attention(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    job = attention_job(problem, out, log_sum_exp)
    heads = job.sequences * job.heads
    task_heads = heads_per_task(job, heads)
    scratch = (KEYS + 1) * QUERIES + 2 * KEYS * job.pitch + job.chunk * (2 * job.pitch + 4)
    _attend(ForwardJob(job, task_heads), ceil_div(heads, task_heads) * job.chunks, scratch)
