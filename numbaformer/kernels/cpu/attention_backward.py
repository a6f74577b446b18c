"""Attention's backward pass. It rebuilds each block of weights from the scores and the log-sum-exp.

One task owns a key head of a sequence, with all the query heads that use it, so no two add to one gradient.
"""

from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention_blocks import (
    CHUNK,
    KEYS,
    QUERIES,
    TILE_ROWS,
    AttentionJob,
    attention_job,
    exp,
    key_range,
    product,
    restrict,
)
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import Kernel
from numbaformer.kernels.cpu.moves import (
    ONE,
    Matrix,
    clear,
    copy_padded,
    copy_transposed,
    corner,
    matrix,
    round_up,
)
from numbaformer.kernels.cpu.pointer import Bits, Floats, as_bits, load, load_part, store, store_part
from numbaformer.kernels.cpu.target import LANES
from numbaformer.kernels.cpu.tile import VECTOR, full, lane_sum
from numbaformer.kernels.protocol import Attention, Buffer, Columns


class BackwardJob(NamedTuple):
    forward: AttentionJob
    dout: Floats
    dqueries: Matrix
    dkeys: Matrix
    dvalues: Matrix


@subroutine
def _emit(source: Floats, pitch: int, rows: int, size: int, target: Floats, stride: int, add: bool) -> None:
    """Write or add rows of scratch memory to a gradient."""
    for row in range(rows):
        for i in range(0, size, LANES):
            at, values = target + (row * stride + i), load(source + (row * pitch + i), VECTOR)
            store_part(at, values + load_part(at, VECTOR, size - i) if add else values, size - i)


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
def _chunk_backward(
    job: BackwardJob, sequence: int, head: int, first: int, fresh: bool, scratch: Floats
) -> None:
    """One chunk of one head's queries. If `fresh`, it writes every key's gradient; otherwise it adds."""
    forward = job.forward
    size, pitch, chunk, width = (
        forward.head_size,
        forward.pitch,
        forward.chunk,
        forward.heads * forward.head_size,
    )
    first_row, length = forward.query_spans[2 * sequence] + first, forward.query_spans[2 * sequence + 1]
    key_row, key_length = forward.key_spans[2 * sequence], forward.key_spans[2 * sequence + 1]
    count, shift, key_column = min(chunk, length - first), key_length - length, head // forward.group * size

    scores = scratch  # [KEYS, QUERIES]
    slopes = scores + KEYS * QUERIES
    keys = slopes + KEYS * QUERIES  # [KEYS, pitch]
    values = keys + KEYS * pitch
    dkeys = values + KEYS * pitch
    dvalues = dkeys + KEYS * pitch
    queries = dvalues + KEYS * pitch  # [chunk, pitch]
    douts = queries + chunk * pitch
    dqueries = douts + chunk * pitch
    queries_across = dqueries + chunk * pitch  # a block after another, each [pitch, QUERIES]
    douts_across = queries_across + chunk * pitch
    logs = douts_across + chunk * pitch  # [chunk]
    means = logs + chunk  # of the gradients of a query's weights, under those weights: dout · out
    hashes = as_bits(means + chunk)

    padded, origin = round_up(count, LANES), first_row * width + head * size
    copy_padded(
        corner(forward.queries, first_row, head * size), forward.queries.stride, count, size, queries, pitch
    )
    copy_padded(job.dout + origin, width, count, size, douts, pitch)
    clear(queries + count * pitch, (padded - count) * pitch)
    clear(douts + count * pitch, (padded - count) * pitch)
    clear(dqueries, padded * pitch)
    for i in range(0, count, QUERIES):
        at, block = i * pitch, min(QUERIES, padded - i)
        copy_transposed(
            queries + at, pitch, block, pitch, forward.scale, queries_across + at, QUERIES, scores
        )
        copy_transposed(douts + at, pitch, block, pitch, ONE, douts_across + at, QUERIES, scores)
    for i in range(count):
        products, out = full(0.0, VECTOR), forward.out + (origin + i * width)
        for j in range(0, size, LANES):
            products += load(douts + (i * pitch + j), VECTOR) * load_part(out + j, VECTOR, size - j)
        means[i] = lane_sum(products)
        logs[i] = forward.log_sum_exp[(first_row + i) * forward.heads + head]
    hash_rows(forward.dropout, first_row, count, head, hashes)

    begin, end = (0, key_length) if fresh else key_range(forward, first + shift, count, key_length)
    for start in range(begin, end, KEYS):
        rows, row = min(KEYS, end - start), key_row + start
        copy_padded(corner(forward.keys, row, key_column), forward.keys.stride, rows, size, keys, pitch)
        copy_padded(corner(forward.values, row, key_column), forward.values.stride, rows, size, values, pitch)
        clear(dkeys, round_up(rows, LANES) * pitch)
        clear(dvalues, round_up(rows, LANES) * pitch)
        for i in range(0, count, QUERIES):
            at, block = i * pitch, min(QUERIES, count - i)
            low, high = key_range(forward, first + i + shift, block, start + rows)
            seen = high - start
            if seen <= 0 or low >= high:
                continue
            product(scores, False, seen, block, size, keys, pitch, 1, queries_across + at, QUERIES)
            product(slopes, False, seen, block, size, values, pitch, 1, douts_across + at, QUERIES)
            restrict(forward, scores, sequence, head, first + i, block, shift, start, seen)
            for j in range(0, block, LANES):
                _differentiate(
                    forward, scores + j, slopes + j, start, seen, logs + i + j, means + i + j, hashes + i + j
                )
            # The products below fill whole tiles, whose last rows must add nothing.
            clear(scores + seen * QUERIES, -seen % TILE_ROWS * QUERIES)
            clear(slopes + seen * QUERIES, -seen % TILE_ROWS * QUERIES)
            product(dvalues, True, seen, size, block, scores, QUERIES, 1, douts + at, pitch)
            product(dkeys, True, seen, size, block, slopes, QUERIES, 1, queries + at, pitch)
            product(dqueries + at, True, block, size, seen, slopes, 1, QUERIES, keys, pitch)
        _emit(dkeys, pitch, rows, size, corner(job.dkeys, row, key_column), job.dkeys.stride, not fresh)
        _emit(dvalues, pitch, rows, size, corner(job.dvalues, row, key_column), job.dvalues.stride, not fresh)
    _emit(
        dqueries, pitch, count, size, corner(job.dqueries, first_row, head * size), job.dqueries.stride, False
    )


@Kernel
def _attend_backward(job: BackwardJob, task: int, scratch: Floats) -> None:
    forward = job.forward
    sequence, first_head = divmod(task * forward.group, forward.heads)
    length = max(1, forward.query_spans[2 * sequence + 1])  # with no queries, the keys still get their zeros
    for head in range(first_head, first_head + forward.group):
        for first in range(0, length, CHUNK):
            _chunk_backward(job, sequence, head, first, (head == first_head) & (first == 0), scratch)


def attention_backward(
    problem: Attention,
    out: Buffer,
    log_sum_exp: Buffer,
    dout: Buffer,
    gradients: tuple[Columns, Columns, Columns],
) -> None:
    forward = attention_job(problem, out, log_sum_exp)
    tasks = len(problem.query_spans.bounds) * forward.heads // forward.group
    scratch = KEYS * (2 * QUERIES + 4 * forward.pitch) + forward.chunk * (5 * forward.pitch + 3)
    _attend_backward(BackwardJob(forward, dout, *map(matrix, gradients)), tasks, scratch)
