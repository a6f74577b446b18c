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
    LOG2_E,
    QUERIES,
    AttentionJob,
    attention_job,
    bias_offset,
    heads_per_task,
    kept_pair,
    key_range,
    lay_across,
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
from numbaformer.kernels.cpu.attention.product import WIDE_ROW, Rows, Strided, product
from numbaformer.kernels.cpu.epilogue import DropoutJob, hash_rows
from numbaformer.kernels.cpu.partials import add_partials
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import Matrix, clear, corner, matrix, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
    LINE,
    Bits,
    Floats,
    as_bits,
    load,
    load_part,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import VECTOR, Tile, full, lane_sum
from numbaformer.kernels.protocol import UNLIMITED, Attention, Buffer, Columns

_BAND = 64  # queries whose weights are kept until one product adds them all to the keys' gradients
_STRIDE = _BAND + LINE  # of the weights' rows, which then fall into all of L1's sets


class BackwardJob(NamedTuple):
    forward: AttentionJob
    dout: Matrix
    dqueries: Matrix
    dkeys: Matrix
    dvalues: Matrix
    dbias: Floats  # [sequences · chunks, the size of the forward's bias by distance], or absent
    key_parts: int  # tasks for the chunks of the keys, after those for the queries; or 0 for one task in all
    task_heads: int  # key heads

    def flop(self) -> float:
        """Of the four products that the gradients need. Finding the scores again does not count."""
        return 2 * self.forward.flop()


@inline
def _weight(score: Tile, log_sum_exp: Tile) -> Tile:
    excess = score - log_sum_exp
    return maths.exp2(maths.where(excess > 0.0, 0.0, excess))  # only rounding puts it above 0


@inline
def _differentiate(
    dropout: DropoutJob,
    scores: Floats,
    slopes: Floats,
    key: int,
    keys: int,
    logs: Floats,
    means: Floats,
    hashes: Bits,
) -> None:
    """For a vector of queries, scores become weights, and the weights' gradients those of queries · keysᵀ."""
    store(scores + keys * _STRIDE, full(0.0, VECTOR))  # the partner of an odd last key
    store(slopes + keys * _STRIDE, full(0.0, VECTOR))
    log_sum_exp, mean, row_hashes = load(logs, VECTOR), load(means, VECTOR), load(hashes, VECTOR)
    for j in range(0, keys, 2):
        at, slope = scores + j * _STRIDE, slopes + j * _STRIDE
        used_even = even = _weight(load(at, VECTOR), log_sum_exp)
        used_odd = odd = _weight(load(at + _STRIDE, VECTOR), log_sum_exp)
        if dropout.keys:
            keeps_even, keeps_odd = kept_pair(dropout, row_hashes, key + j)
            used_even = maths.where(keeps_even, even * dropout.scale, 0.0)
            used_odd = maths.where(keeps_odd, odd * dropout.scale, 0.0)
        store(at, used_even)
        store(at + _STRIDE, used_odd)
        store(slope, used_even * load(slope, VECTOR) - even * mean)
        store(slope + _STRIDE, used_odd * load(slope + _STRIDE, VECTOR) - odd * mean)


@subroutine
def _add_by_distance(dbias: Floats, slopes: Floats, queries: int, keys: int) -> None:
    for j in range(keys):
        own = dbias + -j
        store_part(own, load_part(own, WIDE_ROW, queries) + load(slopes + j * _STRIDE, WIDE_ROW), queries)


@inline
def _seen(job: AttentionJob, position: int, queries: int, key: int, keys: int) -> int:
    """How many of a block of keys some queries need, from its first."""
    low, high = key_range(job, position, queries, key + keys)
    return max(0, high - key) if low < high else 0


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

    scores = scratch  # [KEYS + 1, _STRIDE]
    slopes = scores + (KEYS + 1) * _STRIDE
    spare_keys = slopes + (KEYS + 1) * _STRIDE  # [KEYS, pitch]
    spare_values = spare_keys + KEYS * pitch
    spare_queries = spare_values + KEYS * pitch  # [chunk, pitch]
    spare_douts = spare_queries + chunk * pitch
    queries_across = spare_douts + chunk * pitch  # as `lay_across` leaves them
    douts_across = queries_across + chunk * pitch
    logs = douts_across + chunk * pitch  # [chunk]
    means = logs + chunk  # of the gradients of a query's weights, under those weights: dout · out
    hashes = as_bits(means + chunk)

    # The prefetches are spread between the steps, since a burst of them would stall.
    next_queries = next_span(forward, forward.query_spans, sequence)
    next_keys = next_span(forward, forward.key_spans, sequence)
    column, reused = head * size, key_length > KEYS
    queries = readable(forward, forward.queries, first_row, count, column, reused, spare_queries)
    douts = readable(forward, job.dout, first_row, count, column, reused, spare_douts)
    prefetch_share(forward.out, next_queries, column, size)
    lay_across(queries, count, pitch, forward.scale * LOG2_E, queries_across)
    lay_across(douts, count, pitch, forward.scale, douts_across)  # so the slopes hold the scale
    for i in range(0, count if for_queries else 0, QUERIES):
        block = min(QUERIES, count - i)
        if not _seen(forward, first + i + shift, block, 0, key_length):
            clear(corner(job.dqueries, first_row + i, column), job.dqueries.stride, block, size)
    prefetch_share(job.dout, next_queries, column, size)
    for i in range(count):
        products = full(0.0, VECTOR)
        dout, out = douts.first + i * douts.stride, corner(forward.out, first_row + i, column)
        for j in range(0, size, LANES):
            products += load(dout + j, VECTOR) * load_part(out + j, VECTOR, size - j)
        means[i] = lane_sum(products) * forward.scale
        logs[i] = forward.log_sum_exp[(first_row + i) * forward.heads + head]
    hash_rows(forward.dropout, first_row, count, head, hashes)

    for start in range(begin - begin % KEYS, end, KEYS):
        row, rows, reused = key_row + start, min(KEYS, end - start), count > 4 * QUERIES
        keys = readable(forward, forward.keys, row, rows, key_column, reused, spare_keys)
        values = readable(forward, forward.values, row, rows, key_column, reused, spare_values)
        dkeys = Rows(corner(job.dkeys, row, key_column), job.dkeys.stride)
        dvalues = Rows(corner(job.dvalues, row, key_column), job.dvalues.stride)
        written = 0 if fresh else rows
        waiting = 0  # queries whose weights have not yet reached the keys' gradients
        next_key, next_column = next_keys_of(start, end, key_column, size)
        for i in range(round_up(count, QUERIES) - QUERIES, -1, -QUERIES):  # the last queries see furthest
            if key_length > SHORT and i < KEYS:
                for source in (forward.keys, forward.values, job.dkeys, job.dvalues):
                    prefetch_block(source, key_row + next_key + i, next_column, size)
            if length > SHORT and start <= begin:
                for source in (forward.queries, forward.out, job.dout, job.dqueries):
                    prefetch_block(source, first_row + i, column + size, size)
            block, position = min(QUERIES, count - i), first + i + shift
            seen = _seen(forward, position, block, start, rows)
            if not seen:
                continue
            own_scores, own_slopes = Rows(scores + i % _BAND, _STRIDE), Rows(slopes + i % _BAND, _STRIDE)
            lanes = round_up(block, LANES)
            prefetch_share(forward.queries, next_queries, column, size)
            across = Rows(queries_across + i * pitch, QUERIES)
            product(own_scores, False, seen, lanes, size, Strided(keys.first, keys.stride, 1), across)
            prefetch_share(forward.keys, next_keys, key_column, size)
            across = Rows(douts_across + i * pitch, QUERIES)
            product(own_slopes, False, seen, lanes, size, Strided(values.first, values.stride, 1), across)
            restrict(forward, own_scores, sequence, head, first + i, block, shift, start, seen)
            prefetch_share(forward.values, next_keys, key_column, size)
            for j in range(i, i + block, LANES):
                at = j % _BAND
                _differentiate(
                    forward.dropout, scores + at, slopes + at, start, seen, logs + j, means + j, hashes + j
                )

            if for_queries & bool(job.dbias):
                at = bias_offset(forward.bias, sequence, head, first + i, shift, start)
                part = (sequence * forward.chunks + first // CHUNK) * forward.heads * forward.bias.per_head
                _add_by_distance(job.dbias + (part + at), own_slopes.first, block, seen)
            if for_queries:
                dqueries = Rows(corner(job.dqueries, first_row + i, column), job.dqueries.stride)
                begun = max(0, position - forward.behind + 1) < start
                prefetch_share(job.dqueries, next_queries, column, size)
                product(dqueries, begun, block, size, seen, Strided(own_slopes.first, 1, _STRIDE), keys)

            waiting += block
            goes_on = i % _BAND != 0 and _seen(forward, position - QUERIES, QUERIES, start, rows) == seen
            if start < for_keys[1] and not goes_on:
                add = written > 0
                prefetch_share(job.dkeys, next_keys, key_column, size)
                right = Rows(douts.first + i * douts.stride, douts.stride)
                product(dvalues, add, seen, size, waiting, Strided(own_scores.first, _STRIDE, 1), right)
                prefetch_share(job.dvalues, next_keys, key_column, size)
                right = Rows(queries.first + i * queries.stride, queries.stride)
                product(dkeys, add, seen, size, waiting, Strided(own_slopes.first, _STRIDE, 1), right)
                written, waiting = max(written, seen), 0
                next_keys = NO_ROWS
            next_queries = NO_ROWS
        if start < for_keys[1] and written < rows:
            clear(dkeys.first + written * dkeys.stride, dkeys.stride, rows - written, size)
            clear(dvalues.first + written * dvalues.stride, dvalues.stride, rows - written, size)


@inline
def _key_head_backward(job: BackwardJob, owner: int, part: int, scratch: Floats) -> None:
    forward = job.forward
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


@Kernel
def _attend_backward(job: BackwardJob, task: int, scratch: Floats) -> None:
    forward = job.forward
    share, part = divmod(task, forward.chunks + job.key_parts if job.key_parts else 1)
    first, owners = share * job.task_heads, forward.sequences * forward.heads // forward.group
    for owner in range(first, min(first + job.task_heads, owners)):
        _key_head_backward(job, owner, part, scratch)


def attention_backward(
    problem: Attention,
    out: Buffer,
    log_sum_exp: Buffer,
    dout: Buffer,
    gradients: tuple[Columns, Columns, Columns],
) -> None:
    forward = attention_job(problem, out, log_sum_exp)
    key_heads = forward.sequences * forward.heads // forward.group
    task_heads = heads_per_task(forward, key_heads)
    tasks = ceil_div(key_heads, task_heads)
    key_parts = ceil_div(problem.key_spans.longest, CHUNK)
    if 2 * tasks > THREADS.size or min(key_parts, forward.chunks) < 2:  # the parts would not repay their cost
        key_parts = 0
    scratch = 2 * (KEYS + 1) * _STRIDE + 2 * KEYS * forward.pitch + forward.chunk * (4 * forward.pitch + 3)
    dqueries, dkeys, dvalues = map(matrix, gradients)
    bias, dbias = problem.distance_bias, None
    if bias and bias.table.grad is not None and tasks:
        dbias = np.zeros((forward.sequences * forward.chunks, forward.bias.data.size), np.float32)
    douts = forward.out._replace(data=dout)
    job = BackwardJob(forward, douts, dqueries, dkeys, dvalues, dbias, key_parts, task_heads)
    _attend_backward(job, tasks * (forward.chunks + key_parts if key_parts else 1), scratch)
    if bias and dbias is not None:
        add_partials(dbias, None, by_distance := empty(forward.bias.data.shape))
        distances.add_gradient(bias, by_distance, 1 / problem.scale)  # the slopes hold the scale
