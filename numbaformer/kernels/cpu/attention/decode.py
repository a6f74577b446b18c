"""Attention for one query a sequence, as in decoding. A head's features lie along the lanes.

All the heads work on one block of keys while it is in L1, so a key head that several of them share is read
from memory once. A long sequence is cut into parts of a fixed length, which threads take separately, and a
second kernel combines their results (Flash-Decoding).
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention.blocks import (
    KEYS,
    LOG2_E,
    LOWEST,
    AttentionJob,
    attention_job,
    bias_offset,
    key_range,
)
from numbaformer.kernels.cpu.attention.int16_cache import GROUP, WORDS, locate_values, round_head, words_of
from numbaformer.kernels.cpu.runtime.launch import GRAIN, THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.gather import listed_offsets, load_columns
from numbaformer.kernels.cpu.simd.int16 import (
    UNPACKED_STEP,
    accumulate_pairs,
    as_floats,
    unpacked,
)
from numbaformer.kernels.cpu.simd.pointer import (
    CACHE_LINE,
    LINE,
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
from numbaformer.kernels.cpu.simd.tile import (
    SQUARE,
    VECTOR,
    Tile,
    TileType,
    count_from,
    full,
    lane_maximum,
    lane_sum,
    maximum,
    multiply_add,
    row_sums,
)
from numbaformer.kernels.protocol import Attention, Buffer

PART = 512  # keys. The order of the sums depends on it, and not on the count of threads
_THREAD_TASKS = 8  # enough to keep the threads equally busy

_FEATURES = TileType(1, GROUP)
_INTEGER_SQUARE = SQUARE.of(types.int32)
_STATE = 3 * LANES


class DecodeJob(NamedTuple):
    """A head's *result* is its weighted sum of the values, and then three vectors of state.

    They are its highest score, the totals of its weights by lane, and the factor on its earlier sums.
    """

    attention: AttentionJob
    is_int16: bool
    partials: Floats  # [sequences, parts, heads] results, or absent if no sequence has two parts
    parts: int  # in the longest sequence
    key_heads: int
    words: int  # that a head takes in a row of the keys or of the values
    pitch: int  # a head's size in scratch memory: whole groups
    task_sequences: int
    slices: int  # tasks that share a sequence

    is_combining: bool = False

    def flop(self) -> float:
        return 0.0 if self.is_combining else self.attention.flop()


class Scratch(NamedTuple):
    rows: Integers  # [KEYS], of this block of keys
    coming: Integers  # [KEYS], those of the next that are worth prefetching
    queries: Floats  # [heads, pitch + LANES]: each in the type of the keys, and then its scale
    scores: Floats  # [heads, KEYS]
    scales: Floats  # [2 · key heads, KEYS], of int16 keys and then values
    results: Floats  # [heads]


class Range(NamedTuple):
    begin: int
    end: int


@inline
def _result(job: DecodeJob, results: Floats, index: int) -> Floats:
    return results + index * (job.pitch + _STATE)


@inline
def _seen(job: AttentionJob, sequence: int) -> Range:
    """The keys that a sequence's query sees, as places among those of all the sequences."""
    first, length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    begin, end = key_range(job, length - 1, 1, length)
    return Range(first + begin, first + max(begin, end))


@inline
def _count_parts(keys: Range) -> int:
    return max(1, (keys.end - keys.begin + PART - 1) // PART)


@inline
def _row(job: AttentionJob, place: int) -> int:
    row: int = job.key_rows[place] if job.key_rows else place
    return row


@inline
def _prefetch_row(source: Matrix, row: int, columns: Range) -> None:
    """A KV cache's slots are scattered, so the hardware prefetcher cannot follow them."""
    for i in range(columns.begin, columns.end, LINE):
        prefetch(corner(source, row, i), CACHE_LINE)


@inline
def _columns(job: DecodeJob, heads: Range) -> Range:
    """Of these heads' keys or values. In int16 the scales follow the last value."""
    group = job.attention.group
    return Range(heads.begin // group * job.words, ((heads.end - 1) // group + 1) * job.words + job.is_int16)


@inline
def _prepare_queries(job: DecodeJob, sequence: int, heads: Range, queries: Floats) -> None:
    attention, size = job.attention, job.attention.head_size
    for head in range(heads.begin, heads.end):
        source = corner(attention.queries, attention.query_spans[2 * sequence], head * size)
        query, scale = queries + head * (job.pitch + LANES), attention.scale * LOG2_E
        if job.is_int16:
            scale *= round_head(source, size, as_integers(query))
        else:
            for i in range(0, size, LANES):
                store(query + i, load_part(source + i, VECTOR, size - i))
        query[job.pitch] = scale


@inline
def _list_keys(job: DecodeJob, keys: Range, scratch: Scratch) -> None:
    """Find a block's rows and their scales. Up to a whole vector, the last is repeated."""
    for j in range(round_up(keys.end - keys.begin, LANES)):
        scratch.rows[j] = row = _row(job.attention, min(keys.begin + j, keys.end - 1))
        if job.is_int16:
            scales = corner(job.attention.values, row, job.key_heads * job.words)
            for head in range(2 * job.key_heads):
                scratch.scales[head * KEYS + j] = scales[head]


@inline
def _list_coming(job: AttentionJob, keys: Range, count: int, scratch: Scratch) -> int:
    """List and count the next block's rows, but for those that this block has: beams share many."""
    found = 0
    for j in range(min(KEYS, keys.end - keys.begin)):
        scratch.coming[found] = row = _row(job, keys.begin + j)
        found += j >= count or row != scratch.rows[j]
    return found


@inline
def _dot_products(job: DecodeJob, query: Floats, keys: Floats, offsets: tuple[int, ...]) -> Tile:
    """Of a query with a vector's worth of keys, a lane for each."""
    if job.is_int16:
        integers = full(0, _INTEGER_SQUARE)
        for i in range(0, job.words, LANES):
            pairs = load(as_integers(keys + i), SQUARE, offsets)
            integers = accumulate_pairs(pairs, load(as_integers(query + i), VECTOR), integers)
        return as_floats(row_sums(integers))
    sums = full(0.0, SQUARE)
    for i in range(0, job.words, LANES):
        features = load_columns(keys + i, SQUARE, offsets, job.words - i)
        sums = multiply_add(features, load(query + i, VECTOR), sums)
    return row_sums(sums)


@subroutine
def _score(job: DecodeJob, heads: Range, count: int, coming: int, scratch: Scratch) -> None:
    """Fill the heads' scores for a block, and meanwhile prefetch the keys of so many `coming` rows."""
    attention, columns = job.attention, _columns(job, heads)
    steps = round_up(count, LANES) // LANES * (heads.end - heads.begin)
    fetched, pace = 0, (coming + steps - 1) // steps
    first_key_head, first_sharer = divmod(heads.begin, attention.group)
    for j in range(0, count, LANES):
        offsets = listed_offsets(scratch.rows + j, SQUARE, attention.keys.stride)
        is_real = count_from(j, VECTOR) < count
        key_head, sharer = first_key_head, first_sharer
        for head in range(heads.begin, heads.end):
            for k in range(fetched, min(fetched + pace, coming)):
                _prefetch_row(attention.keys, scratch.coming[k], columns)
            fetched += pace
            query = scratch.queries + head * (job.pitch + LANES)
            keys = corner(attention.keys, 0, key_head * job.words)
            scores = _dot_products(job, query, keys, offsets) * query[job.pitch]
            if job.is_int16:
                scores *= load(scratch.scales + (key_head * KEYS + j), VECTOR)
            store(scratch.scores + (head * KEYS + j), maths.where(is_real, scores, -math.inf))
            sharer += 1
            if sharer == attention.group:
                key_head, sharer = key_head + 1, 0


@inline
def _add_bias(job: AttentionJob, sequence: int, head: int, keys: Range, scores: Floats) -> None:
    """The query stands at the last key."""
    first, length = job.key_spans[2 * sequence], job.key_spans[2 * sequence + 1]
    own = job.bias.data + bias_offset(job.bias, sequence, head, 0, length - 1, keys.begin - first)
    for j in range(keys.end - keys.begin):
        scores[j] += own[j * job.bias.per_key] * LOG2_E


@inline
def _weigh(scores: Floats, count: int, state: Floats) -> None:
    """Turn scores into weights, relative to the highest so far."""
    peaks = before = load(state, VECTOR)
    for j in range(0, count, LANES):
        peaks = maximum(load(scores + j, VECTOR), peaks)
    peak = full(lane_maximum(peaks), VECTOR)
    factor = maths.exp2(before - peak)
    totals = load(state + LANES, VECTOR) * factor
    for j in range(0, count, LANES):
        weights = maths.exp2(load(scores + j, VECTOR) - peak)
        store(scores + j, weights)
        totals += weights
    store(state, peak)
    store(state + LANES, totals)
    store(state + 2 * LANES, factor)


@inline
def _value(is_int16: bool, first: Floats, features: int) -> Tile:
    if is_int16:
        return unpacked(load(as_integers(first), WORDS))
    return load_part(first, _FEATURES, features)


@inline
def _weighted_sum(
    is_int16: bool, values: Floats, stride: int, features: int, rows: Integers, weights: Floats, count: int
) -> Tile:
    """Of a group of features. The even keys and the odd ones have sums of their own, whose waits overlap."""
    even = odd = full(0.0, _FEATURES)
    for j in range(0, count, 2):
        even = multiply_add(_value(is_int16, values + rows[j] * stride, features), weights[j], even)
        odd = multiply_add(_value(is_int16, values + rows[j + 1] * stride, features), weights[j + 1], odd)
    return even + odd


@subroutine
def _mix(job: DecodeJob, heads: Range, count: int, coming: int, scratch: Scratch, results: Floats) -> None:
    """Add a block's weighted values to the heads' results, and meanwhile prefetch the `coming` rows'."""
    source, size = job.attention.values, job.attention.head_size
    rows, columns = scratch.rows, _columns(job, heads)
    steps = job.pitch // GROUP * (heads.end - heads.begin)
    fetched, pace = 0, (coming + steps - 1) // steps
    for head in range(heads.begin, heads.end):
        key_head, weights = head // job.attention.group, scratch.scores + head * KEYS
        values, result = corner(source, 0, key_head * job.words), _result(job, results, head)
        if job.is_int16:
            scales = scratch.scales + (job.key_heads + key_head) * KEYS
            for j in range(0, count, LANES):
                store(weights + j, load(weights + j, VECTOR) * load(scales + j, VECTOR))
        for i in range(0, size, GROUP):
            for k in range(fetched, min(fetched + pace, coming)):
                _prefetch_row(source, scratch.coming[k], columns)
            fetched += pace
            if job.is_int16:
                sums = _weighted_sum(True, values + i // 2, source.stride, GROUP, rows, weights, count)
                sums *= 1 / UNPACKED_STEP
            else:
                sums = _weighted_sum(False, values + i, source.stride, size - i, rows, weights, count)
            store(result + i, multiply_add(load(result + i, _FEATURES), result[job.pitch + 2 * LANES], sums))


@inline
def _reset(job: DecodeJob, result: Floats) -> None:
    for i in range(0, job.pitch, GROUP):
        store(result + i, full(0.0, _FEATURES))
    store(result + job.pitch, full(LOWEST, VECTOR))
    store(result + (job.pitch + LANES), full(0.0, VECTOR))


@inline
def _finish(job: DecodeJob, sequence: int, head: int, result: Floats) -> None:
    attention, size, row = job.attention, job.attention.head_size, job.attention.query_spans[2 * sequence]
    total = lane_sum(load(result + (job.pitch + LANES), VECTOR))
    total = np.float32(1) if total == 0 else total  # a query that sees nothing has sums of 0
    out, share = corner(attention.out, row, head * size), np.float32(1) / total
    for i in range(0, size, GROUP):
        store_part(out + i, load(result + i, _FEATURES) * share, size - i)
    if attention.log_sum_exp:
        attention.log_sum_exp[row * attention.heads + head] = result[job.pitch] + math.log(total) * LOG2_E


@subroutine
def _attend_part(
    job: DecodeJob, sequence: int, part: int, heads: Range, after: Range, scratch: Scratch
) -> None:
    """`after` is the keys that the task will read once it is through this sequence's."""
    attention, seen, results = job.attention, _seen(job.attention, sequence), scratch.results
    is_whole = _count_parts(seen) == 1
    if not is_whole:
        results = _result(job, job.partials, (sequence * job.parts + part) * attention.heads)
    _prepare_queries(job, sequence, heads, scratch.queries)
    for head in range(heads.begin, heads.end):
        _reset(job, _result(job, results, head))

    first = seen.begin + part * PART
    for begin in range(first, min(first + PART, seen.end), KEYS):
        keys = Range(begin, min(begin + KEYS, seen.end))
        rest = Range(keys.end, seen.end) if keys.end < seen.end else after
        count = keys.end - begin
        _list_keys(job, keys, scratch)
        coming = _list_coming(attention, rest, count, scratch)
        _score(job, heads, count, coming, scratch)
        for head in range(heads.begin, heads.end):
            scores = scratch.scores + head * KEYS
            if attention.bias.data:
                _add_bias(attention, sequence, head, keys, scores)
            _weigh(scores, count, _result(job, results, head) + job.pitch)
        _mix(job, heads, count, coming, scratch, results)

    if is_whole:
        for head in range(heads.begin, heads.end):
            _finish(job, sequence, head, _result(job, results, head))


@Kernel
def _attend_once(job: DecodeJob, task: int, memory: Floats) -> None:
    """Some whole sequences, or a slice of one: a run of its pairs of a part and a head."""
    attention, heads = job.attention, job.attention.heads
    rows, queries = as_integers(memory), memory + 2 * KEYS
    scores = queries + heads * (job.pitch + LANES)
    scales = scores + heads * KEYS
    scratch = Scratch(rows, rows + KEYS, queries, scores, scales, scales + 2 * job.key_heads * KEYS)

    share, own_slice = divmod(task, job.slices)
    first = share * job.task_sequences
    end = min(first + job.task_sequences, attention.sequences)
    for sequence in range(first, end):
        seen = _seen(attention, sequence)
        after = _seen(attention, sequence + 1) if sequence + 1 < end else Range(0, 0)
        pairs = _count_parts(seen) * heads * attention.query_spans[2 * sequence + 1]
        low, high = pairs * own_slice // job.slices, pairs * (own_slice + 1) // job.slices
        is_cold = sequence == first
        while low < high:
            part, head = divmod(low, heads)
            own_heads = Range(head, min(heads, head + high - low))
            if is_cold:
                begin = seen.begin + part * PART
                for place in range(begin, min(begin + KEYS, seen.end)):
                    _prefetch_row(attention.keys, _row(attention, place), _columns(job, own_heads))
                    _prefetch_row(attention.values, _row(attention, place), _columns(job, own_heads))
            _attend_part(job, sequence, part, own_heads, after, scratch)
            low, is_cold = (part + 1) * heads, False


@Kernel
def _combine_parts(job: DecodeJob, task: int, whole: Floats) -> None:
    """One head of one sequence."""
    attention, pitch = job.attention, job.pitch
    sequence, head = divmod(task, attention.heads)
    parts = _count_parts(_seen(attention, sequence))
    if parts == 1 or not attention.query_spans[2 * sequence + 1]:
        return
    _reset(job, whole)
    for part in range(parts):
        own = _result(job, job.partials, (sequence * job.parts + part) * attention.heads + head)
        before, own_peak = load(whole + pitch, VECTOR), load(own + pitch, VECTOR)
        peak = maximum(own_peak, before)
        factor, own_factor = maths.exp2(before - peak), maths.exp2(own_peak - peak)
        for i in range(0, pitch + 2 * LANES, LANES):
            store(whole + i, load(whole + i, VECTOR) * factor + load(own + i, VECTOR) * own_factor)
        store(whole + pitch, peak)
    _finish(job, sequence, head, whole)


def _share_out(sequences: int, work: int) -> tuple[int, int]:
    """How many sequences a task takes, and how many tasks a sequence: one of the two is 1.

    A slice of a part reads its keys in smaller pieces, so there are no more than even out the threads.
    """
    threads = THREADS.size
    if sequences >= _THREAD_TASKS * threads:
        return max(1, sequences // (_THREAD_TASKS * threads), GRAIN // work), 1
    return 1, min(threads // math.gcd(threads, sequences), ceil_div(work, GRAIN))


def attend_once(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> None:
    attention, longest = attention_job(problem, out, log_sum_exp), problem.key_spans.longest
    sequences, heads, size = attention.sequences, attention.heads, attention.head_size
    key_heads, pitch, words = heads // attention.group, ceil_div(size, GROUP) * GROUP, size
    if problem.is_int16:
        attention, words = locate_values(attention), words_of(size)
    parts = ceil_div(longest, PART)
    partials = empty((sequences * parts * heads, pitch + _STATE)) if parts > 1 else None
    task_sequences, slices = _share_out(sequences, max(1, longest) * heads * size)

    sizes = parts, key_heads, words, pitch, task_sequences, slices
    job = DecodeJob(attention, problem.is_int16, partials, *sizes)
    scratch = KEYS * (2 + heads + 2 * key_heads) + heads * (2 * pitch + LANES + _STATE)
    _attend_once(job, ceil_div(sequences, task_sequences) * slices, scratch)
    if parts > 1:
        _combine_parts(job._replace(is_combining=True), sequences * heads, pitch + _STATE)
