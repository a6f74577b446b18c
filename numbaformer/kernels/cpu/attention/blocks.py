"""What the attention kernels share: their job, and the work on one block of keys by queries.

A block of scores is `[keys, QUERIES]`. With the queries along the lanes, a softmax never reduces across them.
"""

import math
from typing import NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.attention import distances
from numbaformer.kernels.cpu.epilogue import DropoutJob, dropout_job
from numbaformer.kernels.cpu.runtime.launch import ceil_div
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner, matrix, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
    CACHE_LINE,
    LINE,
    Floats,
    Integers,
    load,
    load_column,
    load_part,
    prefetch,
    store,
    store_corner,
)
from numbaformer.kernels.cpu.simd.target import LANES, TUNING
from numbaformer.kernels.cpu.simd.tile import VECTOR, Tile, TileType, count_from, full, multiply_add
from numbaformer.kernels.protocol import UNLIMITED, Attention, Buffer, Columns

TILE_ROWS = TUNING.attention_rows
QUERIES = 2 * LANES  # in a block
KEYS = 64  # in a block: its keys, values and scores stay in L1
CHUNK = 256  # queries that stay in L2 while the blocks of keys pass by
LOWEST = -3.4028234e38  # the running maximum starts finite, so that -inf minus it is not NaN

PADDING = max(TILE_ROWS, LANES)  # rows are read in whole tiles and whole squares

WIDE, WIDE_ROW = TileType(TILE_ROWS, QUERIES), TileType(1, QUERIES)
NARROW = TileType(TILE_ROWS, LANES)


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


@inline
def exp(x: Tile) -> Tile:
    return maths.exp2(x * maths.LOG2_E)


@inline
def key_range(job: AttentionJob, position: int, queries: int, keys: int) -> tuple[int, int]:
    """The keys that `maths.visible` may show to any of some queries, the first of them at `position`."""
    return max(0, position - job.behind + 1), min(keys, position + queries - 1 + job.ahead)


@subroutine
def readable(
    job: AttentionJob, source: Matrix, row: int, rows: int, column: int, reused: bool, spare: Floats
) -> tuple[Floats, int]:
    """The address and stride of some rows of a head, in a place where whole tiles of them can be read.

    That is a padded copy in `spare` if it must be, or if they are `reused` often enough to repay it.
    Otherwise the padding is the rows that follow, which only ever reach results that nothing uses.
    """
    size, pitch, padded = job.head_size, job.pitch, round_up(rows, PADDING)
    first = corner(source, row, column)
    if size == pitch and row + padded <= source.rows and not reused:
        return first, source.stride
    for i in range(padded):
        for j in range(0, pitch, LANES):
            values = load_part(first + (i * source.stride + j), VECTOR, size - j if i < rows else 0)
            store(spare + (i * pitch + j), values)
    return spare, pitch


@subroutine
def prefetch_next(source: Matrix, row: int, rows: int, column: int, size: int, last: bool) -> None:
    """Fetch what the next task will want: the next head, or after the `last` the next sequence's first."""
    first = corner(source, row + rows, 0) if last else corner(source, row, column + size)
    for i in range(min(rows, KEYS)):
        for j in range(0, size, LINE):
            prefetch(first + (i * source.stride + j), CACHE_LINE)


@inline
def _tile_product(
    shape: TileType,
    row: TileType,
    count: int,
    a: Floats,
    row_step: int,
    k_step: int,
    b: Floats,
    stride: int,
) -> Tile:
    sums = full(0.0, shape)
    for k in range(count):
        sums = multiply_add(load_column(a + k * k_step, shape, row_step), load(b + k * stride, row), sums)
    return sums


@subroutine
def product(
    out: tuple[Floats, int],
    add: bool,
    shape: tuple[int, int, int],
    a: tuple[Floats, int, int],
    b: tuple[Floats, int],
) -> None:
    """Set `out` to A · B, or add that to it. The operands are read in whole tiles.

    `shape` is the rows, columns and K. Each matrix is an address and the stride of its rows; `a`
    has that of its columns too, so that it can be a transpose.
    """
    (rows, columns, count), (source, row_step, k_step) = shape, a
    for row in range(0, rows, TILE_ROWS):
        for column in range(0, columns, QUERIES):
            target = out[0] + (row * out[1] + column)
            first = source + row * row_step
            vectors = b[0] + column
            if columns - column > LANES:
                wide = _tile_product(WIDE, WIDE_ROW, count, first, row_step, k_step, vectors, b[1])
                store_corner(target, wide, out[1], rows - row, columns - column, add)
            else:
                narrow = _tile_product(NARROW, VECTOR, count, first, row_step, k_step, vectors, b[1])
                store_corner(target, narrow, out[1], rows - row, columns - column, add)


@inline
def bias_offset(bias: Bias, sequence: int, head: int, query: int, shift: int, key: int) -> int:
    start = bias.start + sequence * bias.per_sequence + head * bias.per_head
    return start + (query + shift * bias.by_position) * bias.per_query + key * bias.per_key


@subroutine
def restrict(
    job: AttentionJob,
    scores: Floats,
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
            row, own = scores + j * QUERIES, first + j * bias.per_key
            if bias.per_query == 1:
                store(row, load(row, WIDE_ROW) + load_part(own, WIDE_ROW, queries))
            for i in range(0 if bias.per_query == 1 else queries):
                row[i] += own[i * bias.per_query]
    if position + queries - 1 - key >= job.behind or key + keys - 1 - position >= job.ahead:
        for i in range(0, queries, LANES):
            positions = count_from(position + i, VECTOR)
            for j in range(keys):
                at = scores + (j * QUERIES + i)
                shown = maths.visible(positions, key + j, job.behind, job.ahead)
                store(at, maths.where(shown, load(at, VECTOR), -math.inf))
