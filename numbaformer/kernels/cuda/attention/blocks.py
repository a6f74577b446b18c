"""What the attention kernels share: their arguments, and the work on one tile of scores.

A block keeps some rows of one head in shared memory, 16 to a warp, and streams the other side past them
through two alternating stages. The forward pass and the queries' gradient keep queries; the gradient of
the keys and values keeps keys. Each output so has one writer, and the same bits in every run.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbaformer.errors import DeviceError, InputError
from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cuda.epilogue import RUN, Dropout, dropout_arguments
from numbaformer.kernels.cuda.gemm.microkernel import await_operands, multiply
from numbaformer.kernels.cuda.rows import span
from numbaformer.kernels.cuda.runtime.jit import Fixed, branching, for_tiles
from numbaformer.kernels.cuda.runtime.launch import (
    Activations,
    Floats,
    Gpu,
    Integers,
    Kernel,
    Variant,
    ceil_div,
)
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import (
    PANEL,
    Matrix,
    Shared,
    await_copies,
    commit_copies,
    read,
    shared,
    shared_bytes,
    start_copy,
    window,
)
from numbaformer.kernels.cuda.simd.threads import block_in_rows, warp
from numbaformer.kernels.cuda.simd.tile import maximum, minimum, where, zeros
from numbaformer.kernels.protocol import Columns

visible = for_tiles(maths.visible)

HEAD_SIZES = (32, 64, 128, 256)  # a head is padded with zeros to the next of these
_SHORT = 32  # sequences up to this long get blocks of one warp


class Case(NamedTuple):
    """What the kernels know of a problem when they are compiled."""

    size: int  # of a padded head
    short: bool  # whether blocks of one warp suit its sequences
    drops: bool
    biased: bool


class Problem(NamedTuple):
    queries: Activations
    keys: Activations
    values: Activations
    query_spans: Integers
    key_spans: Integers
    log_sum_exp: Floats  # [heads, query tokens]
    head_size: int
    group: int  # query heads to a key head
    scale: float
    behind: int
    ahead: int
    bias: Floats
    sequence_stride: int
    head_stride: int
    query_stride: int
    key_stride: int
    buckets: Integers  # if present, `bias` is [buckets, heads]
    dropout: Dropout


@dataclass(frozen=True)
class Plan(Fixed):
    """The kernels' compile-time choices."""

    precision: str
    dtype: str
    size: int  # of a padded head
    kept: int  # rows that a block keeps
    step: int  # rows of the other side in a stage
    swizzled: bool  # for Hopper's warp groups
    resident: int  # blocks on a multiprocessor
    biased: bool


class Sequence(NamedTuple):
    index: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any


def _kept_rows(case: Case) -> int:
    return 16 if case.short or case.size > 128 else 64


def plan_for(variant: Variant, case: Case, widest: int = 64) -> Plan:
    size, kept = case.size, _kept_rows(case)
    wide = variant.precision == "bfloat16" and variant.aligned and kept == 64
    swizzled = wide and variant.has_warp_groups and size >= PANEL
    # The step is what the registers and shared memory hold beside the accumulators and the kept rows.
    is_roomy = size == 32 or ((size == 64 or swizzled) and not case.biased)
    step = 16 if not wide else widest if is_roomy else widest // 2
    resident = 1
    if wide and size <= 64 and not variant.is_turing:  # more blocks hide more waiting, until registers spill
        resident = 2 if case.biased else 4 if (swizzled or size == 32) and not case.drops else 3
    return Plan(variant.precision, variant.dtype, size, kept, step, swizzled, resident, case.biased)


def kernel_of(function: Any, plan: Plan, kept_tiles: int) -> Kernel:
    size = _bytes(plan, 4 * plan.step + kept_tiles * plan.kept)
    return Kernel(function, 2 * plan.kept, size, plan.resident, warp_groups=plan.swizzled)


def _bytes(plan: Plan, rows: int) -> int:
    return shared_bytes(plan.dtype, rows, plan.size, plan.swizzled)


def stage(plan: Plan, iteration: Any) -> tuple[Shared, Shared]:
    offsets = ((iteration % 2 * 2 + i) * _bytes(plan, plan.step) for i in (0, 1))
    first, second = (shared(offset, plan.dtype, plan.step, plan.size, plan.swizzled) for offset in offsets)
    return first, second


def keep(plan: Plan, slot: int, source: Matrix, first: Any) -> Shared:
    offset = _bytes(plan, 4 * plan.step + slot * plan.kept)
    target = shared(offset, plan.dtype, plan.kept, plan.size, plan.swizzled)
    start_copy(target, source, first, 0, 2 * plan.kept)
    return target


def fetch(plan: Plan, iteration: Any, one: Matrix, other: Matrix, first: Any) -> None:
    for target, source in zip(stage(plan, iteration), (one, other), strict=True):
        start_copy(target, source, first, 0, 2 * plan.kept)
    commit_copies()


def await_stage(plan: Plan) -> None:
    await_copies(0)
    await_operands(plan.swizzled)


def sequence_of(p: Problem, index: Any) -> Sequence:
    return Sequence(index, *span(p.query_spans, index), *span(p.key_spans, index))


def by_query(x: Matrix, p: Problem, s: Sequence, head: Any) -> Matrix:
    """One head of one sequence, in a matrix that has a row for each query."""
    return window(x, s.first_query, s.queries, head * p.head_size, p.head_size)


def by_key(x: Matrix, p: Problem, s: Sequence, key_head: Any) -> Matrix:
    return window(x, s.first_key, s.keys, key_head * p.head_size, p.head_size)


def per_query(x: Matrix, s: Sequence, head: Any) -> Matrix:
    """The same in [heads, query tokens]."""
    return window(x, head, 1, s.first_query, s.queries)


def against(plan: Plan, kept: Shared, streamed: Shared) -> Any:
    """The warp's kept rows times each row of a stage."""
    row = 0 if plan.swizzled else warp() * 16  # the warp group takes all of them
    return multiply(zeros(2, plan.step // 4), kept, row, streamed, 0, plan.precision)


def gather(plan: Plan, total: Any, weights: Any, streamed: Shared) -> Any:
    """total + a weighted sum of a stage's rows."""
    return multiply(total, weights, 0, streamed.T, 0, plan.precision)


def bucket_of(p: Problem, distances: Any) -> Any:
    """0 if there are no buckets."""
    reach = p.buckets.columns >> 1
    return read(p.buckets, 0, minimum(maximum(distances + reach, 0), 2 * reach))


def add_bias(plan: Plan, scores: Any, p: Problem, s: Sequence, head: Any, queries: Any, keys: Any) -> Any:
    if not plan.biased:
        return scores
    places = (
        s.index * p.sequence_stride + head * p.head_stride + queries * p.query_stride + keys * p.key_stride
    )
    places += bucket_of(p, keys - queries - (s.keys - s.queries)) * p.bias.columns
    table = window(p.bias, 0, 1, 0, p.bias.rows * p.bias.columns)
    return scores + read(table, 0, where((queries < s.queries) & (keys < s.keys), places, -1))


def allowed(p: Problem, s: Sequence, queries: Any, keys: Any) -> Any:
    return visible(queries + (s.keys - s.queries), keys, p.behind, p.ahead) & (keys < s.keys)


@branching
def masked(
    plan: Plan, products: Any, p: Problem, s: Sequence, head: Any, queries: Any, keys: Any, corners: Any
) -> Any:
    """Scores, with -inf where the rule forbids. If it allows a tile's far corners, it allows all of it."""
    scores = add_bias(plan, products * p.scale, p, s, head, queries, keys)
    first_query, last_query, first_key, last_key = corners
    if not (allowed(p, s, first_query, last_key) and allowed(p, s, last_query, first_key)):
        scores = where(allowed(p, s, queries, keys), scores, -math.inf)
    return scores


def own_queries(p: Problem, kept: int, tiles: Any) -> tuple[Any, ...]:
    """The block's sequence, its first query, and the range of keys that its queries can see."""
    index, tile = block_in_rows(tiles)
    s, first = sequence_of(p, index), (tiles - 1 - tile) * kept  # late tiles first: causal ones take longest
    aligned = first + s.keys - s.queries
    low = maximum(aligned - p.behind + 1, 0) & -2  # even, so that a thread's two keys share a dropout hash
    return s, first, low, minimum(s.keys, aligned + kept - 1 + p.ahead)


def own_keys(p: Problem, kept: int, tiles: Any) -> tuple[Any, ...]:
    """The block's sequence, its first key, and the range of queries that can see its keys."""
    index, tile = block_in_rows(tiles)
    s, first = sequence_of(p, index), tile * kept
    aligned = first + s.queries - s.keys
    return s, first, maximum(aligned - p.ahead + 1, 0), minimum(s.queries, aligned + kept - 1 + p.behind)


def key_head_of(p: Problem, head: Any) -> Any:
    return head // p.group


def columns_of(part: Columns) -> Any:
    return part.buffer.columns(part.start, part.width)


def prepare(
    gpu: Gpu, problem: protocol.Attention, log_sum_exp: DeviceArray
) -> tuple[bool, Case, tuple[Any, ...]]:
    """Whether rows are aligned, the case, and a `Problem`'s arguments."""
    queries, keys, values, query_spans, key_spans, head_size = problem[:6]
    if head_size > HEAD_SIZES[-1]:
        raise InputError(
            f"on cuda a head has at most {HEAD_SIZES[-1]} features, not {head_size}: use more heads"
        )
    if gpu.is_turing and head_size > 128 and gpu.dtype != "bfloat16":
        raise DeviceError(
            f"{gpu.driver.name} has too little shared memory for heads of over 128 features in "
            f"{gpu.precision}: use --precision bfloat16"
        )
    edges = head_size
    for part in (queries, keys, values):
        edges |= part.start | part.buffer.shape[1]
    size = max(HEAD_SIZES[0], 1 << (head_size - 1).bit_length())
    short = max(query_spans.longest, key_spans.longest) <= _SHORT
    short |= gpu.is_turing and size > 64  # whose shared memory has no room for more
    tokens, heads = log_sum_exp.shape
    bias, strides, buckets = problem.bias, problem.bias_strides, None
    if problem.distance_bias:
        bias, strides, buckets = problem.distance_bias.table.data, (0, 1, 0, 0), problem.distance_bias.buckets
    arguments = (
        *(*columns_of(queries), *columns_of(keys), *columns_of(values)),
        *(*query_spans.bounds.matrix, *key_spans.bounds.matrix, log_sum_exp.address, heads, tokens, tokens),
        *(head_size, queries.width // keys.width, problem.scale, problem.behind, problem.ahead),
        *(*matrix(bias), *strides, *matrix(buckets), *dropout_arguments(problem.dropout)),
    )
    return edges % RUN == 0, Case(size, short, problem.dropout is not None, bias is not None), arguments


def block_grid(spans: protocol.Spans, heads: int, case: Case) -> tuple[tuple[int, int, int], int]:
    tiles = ceil_div(spans.longest, _kept_rows(case))
    return (spans.bounds.shape[0] * tiles, heads, 1), tiles
