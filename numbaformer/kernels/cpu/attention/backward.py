"""Attention's backward pass. It rebuilds each block of weights from the scores and the log-sum-exp.

No two tasks add to one gradient. As a rule a task owns a key head of a sequence, with all the query heads
that use it. If that leaves threads idle, a task owns only a chunk of its keys' gradients or of its queries'.
The weights are then rebuilt twice, but every sum keeps its order, and so its bits.
"""

from typing import NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention import distances
from numbaformer.kernels.cpu.attention.blocks import (
    CHUNK,
    KEYS,
    QUERIES,
    WIDE_ROW,
    AttentionJob,
    attention_job,
    bias_offset,
    exp,
    key_range,
    prefetch_next,
    product,
    readable,
    restrict,
)
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import ONE, Matrix, clear, copy_transposed, corner, matrix, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Bits, Floats, as_bits, load, load_part, store, store_part
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR, full, lane_sum
from numbaformer.kernels.protocol import UNLIMITED, Attention, Buffer, Columns


class BackwardJob(NamedTuple):
    forward: AttentionJob
    dout: Matrix
    dqueries: Matrix
    dkeys: Matrix
    dvalues: Matrix
    dbias: Floats  # [sequences · chunks, the size of the forward's bias by distance], or absent
    key_parts: int  # tasks for the chunks of the keys, after those for the queries; or 0 for one task in all

    def flop(self) -> float:
        """Of the four products that the gradients need. Finding the scores again does not count."""
        return 2 * self.forward.flop()


@inline
def _differentiate(
    job: AttentionJob,
    scores: Floats,
    slopes: Floats,
    key: int,
    keys: int,
    logs: Floats,
    means: Floats,
    hashes: Bits,
) -> None:
    """For a vector of queries, scores become weights, and the weights' gradients those of queries · keysᵀ."""
    log_sum_exp, mean, dropout = load(logs, VECTOR), load(means, VECTOR), job.dropout
    for j in range(keys):
        excess = load(scores + j * QUERIES, VECTOR) - log_sum_exp
        used = weight = exp(maths.where(excess > 0.0, 0.0, excess))  # only rounding puts it above 0
        if dropout.keys:
            kept = maths.keeps(load(hashes, VECTOR), key + j, dropout.threshold)
            used = maths.where(kept, weight * dropout.scale, 0.0)
        store(scores + j * QUERIES, used)
        store(slopes + j * QUERIES, (used * load(slopes + j * QUERIES, VECTOR) - weight * mean) * job.scale)


@subroutine
def _add_by_distance(dbias: Floats, slopes: Floats, queries: int, keys: int) -> None:
    for j in range(keys):
        own = dbias + -j
        store_part(own, load_part(own, WIDE_ROW, queries) + load(slopes + j * QUERIES, WIDE_ROW), queries)


@subroutine
def _chunk_backward(
    job: BackwardJob,
    sequence: int,
    head: int,
    first: int,
    for_queries: bool,
    for_keys: tuple[int, int],
    fresh: bool,
    scratch: Floats,
) -> None:
    """One chunk of one head's queries: their gradient if `for_queries`, and that of a range of keys.

    If `fresh`, it writes the gradient of every key in the range; otherwise it adds.
    """
    forward = job.forward
    size, pitch, chunk = forward.head_size, forward.pitch, forward.chunk
    first_row, length = forward.query_spans[2 * sequence] + first, forward.query_spans[2 * sequence + 1]
    key_row, key_length = forward.key_spans[2 * sequence], forward.key_spans[2 * sequence + 1]
    count, shift, key_column = min(chunk, length - first), key_length - length, head // forward.group * size
    begin, end = (0, key_length) if fresh else key_range(forward, first + shift, count, key_length)
    if not for_queries:
        begin, end = max(begin, for_keys[0]), min(end, for_keys[1])
        if begin >= end:
            return

    scores = scratch  # [KEYS, QUERIES]
    slopes = scores + KEYS * QUERIES
    spare_keys = slopes + KEYS * QUERIES  # [KEYS, pitch]
    spare_values = spare_keys + KEYS * pitch
    spare_queries = spare_values + KEYS * pitch  # [chunk, pitch]
    spare_douts = spare_queries + chunk * pitch
    queries_across = spare_douts + chunk * pitch  # a block after another, each [pitch, QUERIES]
    douts_across = queries_across + chunk * pitch
    logs = douts_across + chunk * pitch  # [chunk]
    means = logs + chunk  # of the gradients of a query's weights, under those weights: dout · out
    hashes = as_bits(means + chunk)

    column, last, reused = head * size, head + 1 == forward.heads, key_length > KEYS
    queries, query_stride = readable(
        forward, forward.queries, first_row, count, column, reused, spare_queries
    )
    douts, dout_stride = readable(forward, job.dout, first_row, count, column, reused, spare_douts)
    for i in range(0, count, QUERIES):
        at, block = i * pitch, min(QUERIES, count - i)
        lanes, source = round_up(block, LANES), queries + i * query_stride
        copy_transposed(
            source, query_stride, lanes, pitch, forward.scale, queries_across + at, QUERIES, scores
        )
        copy_transposed(
            douts + i * dout_stride, dout_stride, lanes, pitch, ONE, douts_across + at, QUERIES, scores
        )
        low, high = key_range(forward, first + i + shift, block, key_length)
        if for_queries & (low >= high):
            clear(corner(job.dqueries, first_row + i, column), job.dqueries.stride, block, size)
    prefetch_next(forward.queries, first_row, count, column, size, last)
    for i in range(count):
        products, out = full(0.0, VECTOR), corner(forward.out, first_row + i, column)
        for j in range(0, size, LANES):
            products += load(douts + (i * dout_stride + j), VECTOR) * load_part(out + j, VECTOR, size - j)
        means[i] = lane_sum(products)
        logs[i] = forward.log_sum_exp[(first_row + i) * forward.heads + head]
    hash_rows(forward.dropout, first_row, count, head, hashes)
    prefetch_next(job.dout, first_row, count, column, size, last)

    for start in range(begin - begin % KEYS, end, KEYS):
        row, rows, reused = key_row + start, min(KEYS, end - start), count > 2 * QUERIES
        keys, key_stride = readable(forward, forward.keys, row, rows, key_column, reused, spare_keys)
        values, value_stride = readable(forward, forward.values, row, rows, key_column, reused, spare_values)
        dkeys, dvalues = corner(job.dkeys, row, key_column), corner(job.dvalues, row, key_column)
        written = 0 if fresh else rows
        for i in range(round_up(count, QUERIES) - QUERIES, -1, -QUERIES):  # the last queries see furthest
            at, block = i * pitch, min(QUERIES, count - i)
            low, high = key_range(forward, first + i + shift, block, start + rows)
            seen, add = high - start, written > 0
            if seen <= 0 or low >= high:
                continue
            # The prefetches are spread between the steps, since a burst of them would stall.
            early = rows if key_length <= KEYS and not add else 0
            shape = seen, round_up(block, LANES), size
            product((scores, QUERIES), False, shape, (keys, key_stride, 1), (queries_across + at, QUERIES))
            prefetch_next(forward.keys, row, early, key_column, size, last)
            product((slopes, QUERIES), False, shape, (values, value_stride, 1), (douts_across + at, QUERIES))
            prefetch_next(forward.values, row, early, key_column, size, last)
            restrict(forward, scores, sequence, head, first + i, block, shift, start, seen)
            for j in range(i, i + block, LANES):
                lane = j - i
                _differentiate(
                    forward, scores + lane, slopes + lane, start, seen, logs + j, means + j, hashes + j
                )
            prefetch_next(forward.out, first_row, count if early else 0, column, size, last)

            if start < for_keys[1]:
                shape, right = (seen, size, block), (douts + i * dout_stride, dout_stride)
                product((dvalues, job.dvalues.stride), add, shape, (scores, QUERIES, 1), right)
                prefetch_next(job.dvalues, row, early, key_column, size, last)
                right = queries + i * query_stride, query_stride
                product((dkeys, job.dkeys.stride), add, shape, (slopes, QUERIES, 1), right)
                prefetch_next(job.dkeys, row, early, key_column, size, last)
            if for_queries & bool(job.dbias):
                at = bias_offset(forward.bias, sequence, head, first + i, shift, start)
                part = (sequence * forward.chunks + first // CHUNK) * forward.heads * forward.bias.per_head
                _add_by_distance(job.dbias + (part + at), slopes, block, seen)
            if for_queries:
                dqueries = corner(job.dqueries, first_row + i, column), job.dqueries.stride
                product(dqueries, low < start, (block, size, seen), (slopes, 1, QUERIES), (keys, key_stride))
                prefetch_next(job.dqueries, first_row, count if early else 0, column, size, last)
            written = max(written, seen)
        if start < for_keys[1]:
            clear(dkeys + written * job.dkeys.stride, job.dkeys.stride, rows - written, size)
            clear(dvalues + written * job.dvalues.stride, job.dvalues.stride, rows - written, size)


@Kernel
def _attend_backward(job: BackwardJob, task: int, scratch: Floats) -> None:
    forward = job.forward
    owner, part = divmod(task, forward.chunks + job.key_parts if job.key_parts else 1)
    sequence, first_head = divmod(owner * forward.group, forward.heads)
    length = max(1, forward.query_spans[2 * sequence + 1])  # with no queries, the keys still get their zeros
    queries, keys, for_queries = (0, length), (0, UNLIMITED), part < forward.chunks
    if job.key_parts and for_queries:
        queries, keys = (part * CHUNK, min(length, (part + 1) * CHUNK)), (0, 0)
    elif job.key_parts:
        keys = (part - forward.chunks) * CHUNK, (part - forward.chunks + 1) * CHUNK
    for head in range(first_head, first_head + forward.group):
        for first in range(queries[0], queries[1], CHUNK):
            fresh = (head == first_head) & (first == 0)
            _chunk_backward(job, sequence, head, first, for_queries, keys, fresh, scratch)


def attention_backward(
    problem: Attention,
    out: Buffer,
    log_sum_exp: Buffer,
    dout: Buffer,
    gradients: tuple[Columns, Columns, Columns],
) -> None:
    forward = attention_job(problem, out, log_sum_exp)
    tasks = len(problem.query_spans.bounds) * forward.heads // forward.group
    key_parts = ceil_div(problem.key_spans.longest, CHUNK)
    if 2 * tasks > THREADS.size or min(key_parts, forward.chunks) < 2:  # the parts would not repay their cost
        key_parts = 0
    scratch = KEYS * (2 * QUERIES + 2 * forward.pitch) + forward.chunk * (4 * forward.pitch + 3)
    dqueries, dkeys, dvalues = map(matrix, gradients)
    bias, dbias = problem.distance_bias, None
    if bias and bias.table.grad is not None and tasks:
        dbias = np.zeros(
            (len(problem.query_spans.bounds) * forward.chunks, forward.bias.data.size), np.float32
        )
    job = BackwardJob(forward, forward.out._replace(data=dout), dqueries, dkeys, dvalues, dbias, key_parts)
    _attend_backward(job, tasks * (forward.chunks + key_parts if key_parts else 1), scratch)
    if bias and dbias is not None:
        add_partials(dbias, None, by_distance := empty(forward.bias.data.shape))
        distances.add_gradient(bias, by_distance, 1 / problem.scale)  # the slopes hold the scale
