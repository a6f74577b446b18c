"""What the attention kernels share: their job, and the work on one block of keys by queries.

A block of scores is `[keys, QUERIES]`. With the queries along the lanes, a softmax never reduces across them.
Scores and their log-sum-exp are to base 2, as the cheapest exponential is.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention import distances
from numbaformer.kernels.cpu.attention.product import COLUMNS, WIDE_ROW, Rows
from numbaformer.kernels.cpu.epilogue import DropoutJob, dropout_job
from numbaformer.kernels.cpu.runtime.launch import THREADS, ceil_div
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner, matrix
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
    Floats,
    Integers,
    load,
    load_part,
    store,
)
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import (
    SQUARE,
    VECTOR,
    Tile,
    count_from,
    nearest_exponent,
    row_offsets,
    transposed,
)
from numbaformer.kernels.protocol import UNLIMITED, Attention, Buffer, Columns

QUERIES = COLUMNS  # in a block
KEYS = 64  # in a block: its keys, values and scores stay in L1
CHUNK = 256  # queries that stay in L2 while the blocks of keys pass by
LOWEST = -3.4028234e38  # the running maximum starts finite, so that -inf minus it is not NaN
LOG2_E: Any = np.float32(maths.LOG2_E)  # a plain float would make its products float64
_THREAD_TASKS = 8  # enough to keep the threads equally busy


class Bias(NamedTuple):
    data: Floats
    start: int
    by_position: bool  # whether a query counts from the first key, and not from the first query
    per_sequence: int
    per_head: int
    per_query: int
    per_key: int


class AttentionJob(NamedTuple):
    queries: Matrix
    keys: Matrix
    values: Matrix
    out: Matrix
    log_sum_exp: Floats  # [query tokens, heads], or absent
    query_spans: Integers
    key_spans: Integers
    sequences: int
    heads: int
    group: int  # query heads that share a key head
    head_size: int
    pitch: int  # a head's size in scratch memory: whole vectors
    chunk: int  # queries in scratch memory: whole blocks
    chunks: int  # in the longest sequence
    scale: float
    behind: int
    ahead: int
    bias: Bias
    dropout: DropoutJob
    key_rows: Integers  # for one query a sequence only

    def flop(self) -> float:
        """Of the two products, over the pairs of a query and a key that the rule allows."""
        queries = self.query_spans[:, 1]
        keys = np.repeat(self.key_spans[:, 1].astype(np.int64), queries)
        places = np.arange(len(keys)) - np.repeat(np.cumsum(queries), queries) + keys
        seen = np.minimum(keys, places + self.ahead) - np.maximum(0, places - self.behind + 1)
        return 4.0 * self.heads * self.head_size * int(np.maximum(seen, 0).sum())


def attention_job(problem: Attention, out: Buffer, log_sum_exp: Buffer) -> AttentionJob:
    longest, heads = max(1, problem.query_spans.longest), problem.queries.width // problem.head_size
    bias = Bias(problem.bias, 0, False, *problem.bias_strides)
    if problem.distance_bias is not None:
        keys = max(1, problem.key_spans.longest)
        bias = Bias(distances.spread(problem.distance_bias, heads, keys), keys, True, 0, 2 * keys, 1, -1)
    return AttentionJob(
        matrix(problem.queries),
        matrix(problem.keys),
        matrix(problem.values),
        matrix(Columns(out, 0, problem.queries.width)),
        log_sum_exp,
        problem.query_spans.bounds,
        problem.key_spans.bounds,
        sequences=len(problem.query_spans.bounds),
        heads=heads,
        group=problem.queries.width // problem.keys.width,
        head_size=problem.head_size,
        pitch=ceil_div(problem.head_size, LANES) * LANES,
        chunk=min(CHUNK, ceil_div(longest, QUERIES) * QUERIES),
        chunks=ceil_div(longest, CHUNK),
        scale=problem.scale,
        behind=min(problem.behind, UNLIMITED),
        ahead=min(problem.ahead, UNLIMITED),
        bias=bias,
        dropout=dropout_job(problem.dropout),
        key_rows=problem.key_rows,
    )


def heads_per_task(job: AttentionJob, heads: int) -> int:
    """Of so many in all. Taking a task waits for the last one's stores, so short sequences share one."""
    return max(1, min(CHUNK // job.chunk, heads // (_THREAD_TASKS * THREADS.size)))


@inline
def log2(x: Tile) -> Tile:
    """Of numbers from 1 up. The series is that of 2 · atanh(t), which is ln((1 + t) / (1 - t))."""
    exponent = nearest_exponent(x)
    near_one = x * maths.exp2(0.0 - exponent)
    t = (near_one - 1.0) / (near_one + 1.0)
    square = t * t
    series = (((square * (1 / 9) + 1 / 7) * square + 1 / 5) * square + 1 / 3) * square + 1.0
    return series * t * (2 * maths.LOG2_E) + exponent


@inline
def key_range(job: AttentionJob, position: int, queries: int, keys: int) -> tuple[int, int]:
    """The keys that `maths.visible` may show to any of some queries, the first of them at `position`."""
    return max(0, position - job.behind + 1), min(keys, position + queries - 1 + job.ahead)


@inline
def kept_pair(dropout: DropoutJob, hashes: Tile, key: int) -> tuple[Tile, Tile]:
    """Whether dropout spares an even key and the next. Told that it is even, LLVM hashes once for both."""
    even, threshold = key & ~1, dropout.threshold & 0x1FFFF
    return maths.keeps(hashes, even, threshold), maths.keeps(hashes, even | 1, threshold)


@subroutine
def _copy_head(job: AttentionJob, source: Rows, rows: int, target: Floats) -> None:
    for i in range(rows):
        for j in range(0, job.pitch, LANES):
            values = load_part(source.first + (i * source.stride + j), VECTOR, job.head_size - j)
            store(target + (i * job.pitch + j), values)


@inline
def readable(
    job: AttentionJob, source: Matrix, row: int, rows: int, column: int, reused: bool, spare: Floats
) -> Rows:
    """Some rows of a head, in a place where they can be read in whole vectors.

    That is a padded copy in `spare` if it must be, or if they are `reused` often enough to repay it.
    """
    in_place = Rows(corner(source, row, column), source.stride)
    if job.head_size == job.pitch and not reused:
        return in_place
    _copy_head(job, in_place, rows, spare)
    return Rows(spare, job.pitch)


@subroutine
def lay_across(source: Rows, rows: int, pitch: int, scale: float, target: Floats) -> None:
    """Put scaled rows along the lanes: a block after another, each `[pitch, QUERIES]`."""
    for i in range(0, rows, LANES):
        first, offsets = source.first + i * source.stride, row_offsets(SQUARE, rows - i, source.stride)
        lane = i % QUERIES
        block = target + ((i - lane) * pitch + lane)
        for j in range(0, pitch, LANES):
            store(block + j * QUERIES, transposed(load(first + j, SQUARE, offsets)) * scale, QUERIES)


@inline
def bias_offset(bias: Bias, sequence: int, head: int, query: int, shift: int, key: int) -> int:
    start = bias.start + sequence * bias.per_sequence + head * bias.per_head
    return start + (query + shift * bias.by_position) * bias.per_query + key * bias.per_key


@subroutine
def restrict(
    job: AttentionJob,
    scores: Rows,
    sequence: int,
    head: int,
    query: int,
    queries: int,
    shift: int,
    key: int,
    keys: int,
) -> None:
    """Add the bias to a block of scores, and set those that the rule hides to -inf.

    `query` and `key` are the first of each in their sequences. Query i stands at key i + `shift`.
    """
    bias, position = job.bias, query + shift
    if bias.data:
        first = bias.data + bias_offset(bias, sequence, head, query, shift, key)
        for j in range(keys):
            row, own = scores.first + j * scores.stride, first + j * bias.per_key
            if bias.per_query == 1:
                store(row, load(row, WIDE_ROW) + load_part(own, WIDE_ROW, queries) * LOG2_E)
            for i in range(0 if bias.per_query == 1 else queries):
                row[i] += own[i * bias.per_query] * LOG2_E
    for i in range(0, queries, LANES):
        positions, column = count_from(position + i, VECTOR), scores.first + i
        sees_the_first = position + i + LANES - 1 - key < job.behind
        seen_by_all = max(0, position + i + job.ahead - key) if sees_the_first else 0
        for j in range(seen_by_all, keys):
            at = column + j * scores.stride
            shown = maths.visible(positions, key + j, job.behind, job.ahead)
            store(at, maths.where(shown, load(at, VECTOR), -math.inf))
