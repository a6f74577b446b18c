"""Attention's forward pass on an int16 KV cache, with both products in 16-bit integers.

It is `forward`'s online softmax. The queries are rounded as the keys are, and so is each block of weights.
The queries stay along the lanes in both products, so that each query's scales are a vector.
"""

import math
from typing import NamedTuple

from numba import types

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention.blocks import (
    KEYS,
    LOG2_E,
    LOWEST,
    QUERIES,
    AttentionJob,
    attention_job,
    key_range,
    restrict,
)
from numbaformer.kernels.cpu.attention.int16_cache import (
    GROUP_WORDS,
    WORDS,
    locate_values,
    round_head,
    words_of,
)
from numbaformer.kernels.cpu.attention.product import SHORT_ROWS, TALL_ROWS, WIDE_ROW, Rows, Strided, is_short
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.simd.blocks import clear, corner, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.int16 import accumulate_pairs, as_floats, paired
from numbaformer.kernels.cpu.simd.pointer import (
    Floats,
    Integers,
    as_integers,
    load,
    load_column,
    store,
    store_corner,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import SQUARE, VECTOR, TileType, full, maximum, row_offsets, transposed
from numbaformer.kernels.protocol import INT16_LENGTH, Attention, Buffer

_TALL, _SHORT = (TileType(rows, QUERIES, types.int32) for rows in (TALL_ROWS, SHORT_ROWS))
_LEAST_SUM = 1e-30  # of a block's weights. Its step is then no denormal


class Int16PrefillJob(NamedTuple):
    attention: AttentionJob
    key_heads: int
    words: int  # of a head

    def flop(self) -> float:
        return self.attention.flop()


class KeyBlock(NamedTuple):
    keys: Integers  # [KEYS, words]
    values: Integers  # [KEYS / 2, 2 · words]: each feature of an even key beside that of the next
    key_steps: Floats  # [KEYS]
    value_steps: Floats


class QueryBlock(NamedTuple):
    """Each has a lane for each query."""

    queries: Integers  # [words, QUERIES]
    sums: Floats  # [2 · words, QUERIES]
    steps: Floats  # of the queries, times the scores' scale
    peaks: Floats  # the highest score so far
    totals: Floats  # of the weights so far, relative to that
    factors: Floats  # what the earlier sums must be multiplied by
    weight_steps: Floats


class Result(NamedTuple):
    """Where a product goes: out = steps · (A · B), plus factors · out if it is to `add`."""

    out: Floats  # [rows, QUERIES], with room for whole tiles
    steps: Floats
    factors: Floats
    add: bool


@inline
def _query_block(job: Int16PrefillJob, blocks: Floats, first_query: int) -> QueryBlock:
    queries = blocks + first_query * (3 * job.words + 5)
    sums = queries + job.words * QUERIES
    steps = sums + 2 * job.words * QUERIES
    peaks, totals = steps + QUERIES, steps + 2 * QUERIES
    factors, weight_steps = steps + 3 * QUERIES, steps + 4 * QUERIES
    return QueryBlock(as_integers(queries), sums, steps, peaks, totals, factors, weight_steps)


@inline
def _tile(shape: TileType, result: Result, row: int, rows: int, depth: int, a: Strided, b: Integers) -> None:
    first, offsets = a.first + row * a.row_stride, row_offsets(shape, rows - row, a.row_stride)
    sums = full(0, shape)
    for k in range(depth):
        column = load_column(first + k * a.k_stride, shape, offsets)
        sums = accumulate_pairs(column, load(b + k * QUERIES, WIDE_ROW), sums)
    out, scaled = result.out + row * QUERIES, as_floats(sums) * load(result.steps, WIDE_ROW)
    if result.add:
        scaled += load(out, shape, QUERIES) * load(result.factors, WIDE_ROW)
    store(out, scaled, QUERIES)


@subroutine
def _product(result: Result, rows: int, depth: int, a: Strided, b: Integers) -> None:
    row = 0
    while row < rows:
        if is_short(rows - row):
            _tile(_SHORT, result, row, rows, depth, a, b)
            row += SHORT_ROWS
        else:
            _tile(_TALL, result, row, rows, depth, a, b)
            row += TALL_ROWS


@inline
def _begin(job: Int16PrefillJob, block: QueryBlock, row: int, count: int, head: int, spare: Integers) -> None:
    """Round a block of queries, and lay them along the lanes. The last fills any lanes that are left."""
    attention, words = job.attention, job.words
    for i in range(QUERIES):
        query = corner(attention.queries, row + min(i, count - 1), head * attention.head_size)
        block.steps[i] = round_head(query, attention.head_size, spare + i * words) * attention.scale * LOG2_E
    for i in range(0, QUERIES, LANES):
        for j in range(0, words, LANES):
            square = load(spare + (i * words + j), SQUARE, words)
            store(block.queries + (j * QUERIES + i), transposed(square), QUERIES)
    store(block.peaks, full(LOWEST, WIDE_ROW))
    store(block.totals, full(0.0, WIDE_ROW))
    clear(block.sums, QUERIES, 2 * words, QUERIES)


@inline
def _gather(job: Int16PrefillJob, place: int, count: int, key_head: int, block: KeyBlock) -> None:
    """Copy a block of one head out of the cache. An odd last key is its own partner."""
    attention, words = job.attention, job.words
    for j in range(round_up(count, 2)):
        row = attention.key_rows[place + min(j, count - 1)]
        key = as_integers(corner(attention.keys, row, key_head * words))
        for i in range(0, words, GROUP_WORDS):
            store(block.keys + (j * words + i), load(key + i, WORDS))
        steps = corner(attention.values, row, job.key_heads * words + key_head)
        block.key_steps[j], block.value_steps[j] = steps[0], steps[job.key_heads]
    values = as_integers(corner(attention.values, 0, key_head * words))
    for j in range(0, count, 2):
        even_value = values + attention.key_rows[place + j] * attention.values.stride
        odd_value = values + attention.key_rows[place + min(j + 1, count - 1)] * attention.values.stride
        for i in range(0, words, GROUP_WORDS):
            even, odd = load(even_value + i, WORDS), load(odd_value + i, WORDS)
            group = block.values + (j * words + 2 * i)
            store(group, (even & 0xFFFF) ^ (odd << 16))
            store(group + GROUP_WORDS, (even >> 16) ^ (odd & -0x10000))


@inline
def _weigh(scores: Floats, seen: int, keys: KeyBlock, block: QueryBlock, weights: Integers) -> None:
    """Turn scores into pairs of rounded weights, each of which holds its value's step.

    A query's weights add up to INT16_LENGTH, so their product with the values cannot overflow.
    """
    store(scores + seen * QUERIES, full(-math.inf, WIDE_ROW))  # the partner of an odd last key
    even_count = round_up(seen, 2)
    peak = before = load(block.peaks, WIDE_ROW)
    for j in range(seen):
        score = load(scores + j * QUERIES, WIDE_ROW) * keys.key_steps[j]
        store(scores + j * QUERIES, score)
        peak = maximum(score, peak)

    total = scaled_total = full(0.0, WIDE_ROW)
    for j in range(even_count):
        weight = maths.exp2(load(scores + j * QUERIES, WIDE_ROW) - peak)
        total += weight
        weight *= keys.value_steps[j]
        scaled_total += weight
        store(scores + j * QUERIES, weight)

    step = (scaled_total + _LEAST_SUM) * (1 / INT16_LENGTH)
    levels = 1.0 / step
    for j in range(0, even_count, 2):
        even, odd = load(scores + j * QUERIES, WIDE_ROW), load(scores + (j + 1) * QUERIES, WIDE_ROW)
        store(weights + j // 2 * QUERIES, paired(even * levels, odd * levels))

    factor = maths.exp2(before - peak)
    store(block.weight_steps, step)
    store(block.factors, factor)
    store(block.peaks, peak)
    store(block.totals, load(block.totals, WIDE_ROW) * factor + total)


@inline
def _finish(job: AttentionJob, block: QueryBlock, row: int, count: int, head: int) -> None:
    for i in range(0, count, LANES):
        total = load(block.totals + i, VECTOR)
        share = 1.0 / maths.where(total <= 0.0, 1.0, total)  # a query that sees nothing has sums of 0
        for j in range(0, job.head_size, LANES):
            means = transposed(load(block.sums + (j * QUERIES + i), SQUARE, QUERIES) * share)
            out = corner(job.out, row + i, head * job.head_size + j)
            store_corner(out, means, job.out.stride, count - i, job.head_size - j, False)


@Kernel
def _attend_int16(job: Int16PrefillJob, task: int, scratch: Floats) -> None:
    """A chunk of the queries of one head of one sequence."""
    attention, words = job.attention, job.words
    sequence, head = divmod(task // attention.chunks, attention.heads)
    first = task % attention.chunks * attention.chunk
    first_row, length = attention.query_spans[2 * sequence] + first, attention.query_spans[2 * sequence + 1]
    key_place, key_length = attention.key_spans[2 * sequence], attention.key_spans[2 * sequence + 1]
    count, shift = min(attention.chunk, length - first), key_length - length
    if count <= 0:
        return

    scores = scratch  # [KEYS + TALL_ROWS, QUERIES]
    weights = as_integers(scores + (KEYS + TALL_ROWS) * QUERIES)  # [KEYS / 2, QUERIES]
    steps = scores + (2 * KEYS + TALL_ROWS) * QUERIES
    key_words = as_integers(steps + 2 * KEYS)
    keys = KeyBlock(key_words, key_words + KEYS * words, steps, steps + KEYS)
    by_key, by_feature = Strided(keys.keys, words, 1), Strided(keys.values, 1, 2 * words)
    blocks = steps + 2 * KEYS * (1 + words)
    for i in range(0, count, QUERIES):
        _begin(job, _query_block(job, blocks, i), first_row + i, count - i, head, key_words)

    begin, end = key_range(attention, first + shift, count, key_length)
    for start in range(begin - begin % KEYS, end, KEYS):
        rows = min(KEYS, end - start)
        _gather(job, key_place + start, rows, head // attention.group, keys)
        for i in range(0, count, QUERIES):
            block, queries = _query_block(job, blocks, i), min(QUERIES, count - i)
            low, high = key_range(attention, first + i + shift, queries, start + rows)
            seen = high - start
            if seen <= 0 or low >= high:
                continue
            _product(Result(scores, block.steps, block.factors, False), seen, words, by_key, block.queries)
            restrict(attention, Rows(scores, QUERIES), sequence, head, first + i, queries, shift, start, seen)
            _weigh(scores, seen, keys, block, weights)
            sums = Result(block.sums, block.weight_steps, block.factors, True)
            _product(sums, 2 * words, (seen + 1) // 2, by_feature, weights)

    for i in range(0, count, QUERIES):
        _finish(attention, _query_block(job, blocks, i), first_row + i, min(QUERIES, count - i), head)


def attention(problem: Attention, out: Buffer) -> None:
    """With no bias and no dropout."""
    job, words = locate_values(attention_job(problem, out, None)), words_of(problem.head_size)
    scratch = (2 * KEYS + TALL_ROWS) * QUERIES + 2 * KEYS * (1 + words) + job.chunk * (3 * words + 5)
    tasks = job.sequences * job.heads * job.chunks
    _attend_int16(Int16PrefillJob(job, job.heads // job.group, words), tasks, scratch)
