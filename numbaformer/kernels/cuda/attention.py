"""Attention in tiles, with an online softmax: no matrix of all the scores ever exists.

A block keeps some rows of one head in shared memory, 16 to a warp, and streams the other side past them
through two alternating stages. The forward pass and the queries' gradient keep queries; the gradient of
the keys and values keeps keys. Each output so has one writer, and the same bits in every run.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cuda.access import (
    Matrix,
    Shared,
    await_copies,
    commit_copies,
    read,
    shared,
    shared_bytes,
    start_copy,
    window,
    write,
    write_if,
)
from numbaformer.kernels.cuda.epilogue import RUN, Dropout, dropout_arguments, dropout_factors
from numbaformer.kernels.cuda.lowering import Fixed, branching, for_tiles
from numbaformer.kernels.cuda.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.multiply import multiply, own_columns, own_rows, quad_maxima, quad_sums
from numbaformer.kernels.cuda.program import Activations, Floats, Gpu, Integers, Kernel, Variant, blocks_for
from numbaformer.kernels.cuda.rows import span
from numbaformer.kernels.cuda.threads import barrier, block, block_in_rows, lane, warp
from numbaformer.kernels.cuda.tile import LOWEST, exp, full, log, maximum, minimum, row_sums, where, zeros
from numbaformer.kernels.protocol import Columns

visible = for_tiles(maths.visible)

HEAD_SIZES = (32, 64, 128, 256)  # a head is padded with zeros to the next of these
_SHORT = 32  # sequences up to this long get blocks of one warp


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
    dropout: Dropout


@dataclass(frozen=True)
class Plan(Fixed):
    """The kernels' compile-time choices."""

    precision: str
    dtype: str
    size: int  # of a padded head
    kept: int  # rows that a block keeps
    step: int  # rows of the other side in a stage


class Sequence(NamedTuple):
    index: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any


def _kept_rows(size: int, short: bool) -> int:
    return 16 if short or size > 128 else 64


def _plan(variant: Variant, size: int, short: bool, widest: int = 64) -> Plan:
    # The step is what the registers hold beside the accumulators.
    wide = variant.precision == "bfloat16" and variant.aligned and size <= 64 and not short
    return Plan(variant.precision, variant.dtype, size, _kept_rows(size, short), widest if wide else 16)


def _kernel(function: Any, plan: Plan, kept_tiles: int) -> Kernel:
    return Kernel(
        function, 2 * plan.kept, shared_bytes(plan.dtype, 4 * plan.step + kept_tiles * plan.kept, plan.size)
    )


def stage(plan: Plan, turn: Any) -> tuple[Shared, Shared]:
    size = shared_bytes(plan.dtype, plan.step, plan.size)
    first, second = (shared((turn % 2 * 2 + i) * size, plan.dtype, plan.step, plan.size) for i in (0, 1))
    return first, second


def keep(plan: Plan, slot: int, source: Matrix, first: Any) -> Shared:
    offset = shared_bytes(plan.dtype, 4 * plan.step + slot * plan.kept, plan.size)
    target = shared(offset, plan.dtype, plan.kept, plan.size)
    start_copy(target, source, first, 0, 2 * plan.kept)
    return target


def fetch(plan: Plan, turn: Any, one: Matrix, other: Matrix, first: Any) -> None:
    for target, source in zip(stage(plan, turn), (one, other), strict=True):
        start_copy(target, source, first, 0, 2 * plan.kept)
    commit_copies()


def await_stage() -> None:
    await_copies(0)
    barrier()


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
    return multiply(zeros(2, plan.step // 4), kept, warp() * 16, streamed, 0, plan.precision)


def gather(plan: Plan, total: Any, weights: Any, streamed: Shared) -> Any:
    """total + a weighted sum of a stage's rows."""
    return multiply(total, weights, 0, streamed.T, 0, plan.precision)


def add_bias(scores: Any, p: Problem, s: Sequence, head: Any, queries: Any, keys: Any) -> Any:
    if p.bias.aligned:  # a bias always goes to the unaligned variant, to spare the fast one's registers
        return scores
    places = (
        s.index * p.sequence_stride + head * p.head_stride + queries * p.query_stride + keys * p.key_stride
    )
    return scores + read(p.bias, 0, where((queries < s.queries) & (keys < s.keys), places, -1))


def allowed(p: Problem, s: Sequence, queries: Any, keys: Any) -> Any:
    return visible(queries + (s.keys - s.queries), keys, p.behind, p.ahead) & (keys < s.keys)


@branching
def masked(products: Any, p: Problem, s: Sequence, head: Any, queries: Any, keys: Any, corners: Any) -> Any:
    """Scores, with -inf where the rule forbids. If it allows a tile's far corners, it allows all of it."""
    scores = add_bias(products * p.scale, p, s, head, queries, keys)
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


def attention_kernel(variant: Variant, size: int, short: bool) -> Kernel:
    plan = _plan(variant, size, short)
    kept, step, own_size = plan.kept, plan.step, size // 4

    def kernel(p: Problem, tiles: int, out: Activations) -> None:
        s, first, low, high = own_queries(p, kept, tiles)
        if first >= s.queries:
            return
        head, queries = block()[1], own_rows(first + warp() * 16, 16)
        key_head = key_head_of(p, head)
        keys, values = by_key(p.keys, p, s, key_head), by_key(p.values, p, s, key_head)
        q = keep(plan, 0, by_query(p.queries, p, s, head), first)
        fetch(plan, 0, keys, values, low)
        top, total, gathered = full(LOWEST, 2, 1), zeros(2, 1), zeros(2, own_size)
        for turn in range((high - low + step - 1) // step):
            start = low + turn * step
            await_stage()
            if start + step < high:
                fetch(plan, turn + 1, keys, values, start + step)
            k, v = stage(plan, turn)
            columns, corners = (
                own_columns(start, step),
                (first, first + kept - 1, start, start + step - 1),
            )
            scores = masked(against(plan, q, k), p, s, head, queries, columns, corners)
            higher = maximum(top, quad_maxima(scores))
            weights, shrink = exp(scores - higher), exp(top - higher)
            top, total = higher, total * shrink + row_sums(weights)
            if p.dropout.keys.present:
                weights *= dropout_factors(p.dropout, queries + s.first_query, head, columns)
            gathered = gather(plan, gathered * shrink, weights, v)
        await_copies(0)
        total = quad_sums(total)
        total = where(total == 0.0, 1.0, total)  # a query that sees nothing
        write(by_query(out, p, s, head), queries, own_columns(0, size), gathered * (1.0 / total), 2)
        write_if(lane() % 4 == 0, per_query(p.log_sum_exp, s, head), 0, queries, top + log(total))

    return _kernel(kernel, plan, 1)


def query_gradient_kernel(variant: Variant, size: int, short: bool) -> Kernel:
    plan = _plan(variant, size, short)
    kept, step, own_size = plan.kept, plan.step, size // 4

    def kernel(
        p: Problem, tiles: int, out: Activations, dout: Activations, deltas: Floats, dq: Activations
    ) -> None:
        """dscores = weights · (dweights - delta), where a query's delta is out · dout."""
        s, first, low, high = own_queries(p, kept, tiles)
        if first >= s.queries:
            return
        head, queries, features = block()[1], own_rows(first + warp() * 16, 16), own_columns(0, size)
        key_head = key_head_of(p, head)
        keys, values = by_key(p.keys, p, s, key_head), by_key(p.values, p, s, key_head)
        own_dout = by_query(dout, p, s, head)
        q, do = keep(plan, 0, by_query(p.queries, p, s, head), first), keep(plan, 1, own_dout, first)
        fetch(plan, 0, keys, values, low)
        delta = quad_sums(
            read(by_query(out, p, s, head), queries, features, 2) * read(own_dout, queries, features, 2)
        )
        write_if(lane() % 4 == 0, per_query(deltas, s, head), 0, queries, delta)
        log_sum_exp, total = read(per_query(p.log_sum_exp, s, head), 0, queries), zeros(2, own_size)
        for turn in range((high - low + step - 1) // step):
            start = low + turn * step
            await_stage()
            if start + step < high:
                fetch(plan, turn + 1, keys, values, start + step)
            k, v = stage(plan, turn)
            columns, corners = (
                own_columns(start, step),
                (first, first + kept - 1, start, start + step - 1),
            )
            weights = exp(masked(against(plan, q, k), p, s, head, queries, columns, corners) - log_sum_exp)
            dweights = against(plan, do, v)
            if p.dropout.keys.present:
                dweights *= dropout_factors(p.dropout, queries + s.first_query, head, columns)
            total = gather(plan, total, weights * (dweights - delta), k)
        await_copies(0)
        write(by_query(dq, p, s, head), queries, features, total * p.scale, 2)

    return _kernel(kernel, plan, 2)


def key_gradient_kernel(variant: Variant, size: int, short: bool) -> Kernel:
    plan = _plan(variant, size, short, widest=32)  # it has two accumulators
    kept, step, own_size = plan.kept, plan.step, size // 4

    def kernel(
        p: Problem, tiles: int, dout: Activations, deltas: Floats, dk: Activations, dv: Activations
    ) -> None:
        """The same scores transposed, with keys down the rows, summed over the heads that share them."""
        s, first, low, high = own_keys(p, kept, tiles)
        if first >= s.keys:
            return
        key_head, keys = block()[1], own_rows(first + warp() * 16, 16)
        k = keep(plan, 0, by_key(p.keys, p, s, key_head), first)
        v = keep(plan, 1, by_key(p.values, p, s, key_head), first)
        key_total, value_total = zeros(2, own_size), zeros(2, own_size)
        for head in range(key_head * p.group, (key_head + 1) * p.group):
            own_q, own_dout = by_query(p.queries, p, s, head), by_query(dout, p, s, head)
            fetch(plan, 0, own_q, own_dout, low)
            for turn in range((high - low + step - 1) // step):
                start = low + turn * step
                await_stage()
                if start + step < high:
                    fetch(plan, turn + 1, own_q, own_dout, start + step)
                q, do = stage(plan, turn)
                queries, corners = (
                    own_columns(start, step),
                    (start, start + step - 1, first, first + kept - 1),
                )
                scores = masked(against(plan, k, q), p, s, head, queries, keys, corners)
                weights = exp(scores - read(per_query(p.log_sum_exp, s, head), 0, queries))
                survivors = weights
                if p.dropout.keys.present:
                    survivors = weights * dropout_factors(p.dropout, queries + s.first_query, head, keys)
                value_total = gather(plan, value_total, survivors, do)
                dscores = survivors * against(plan, v, do) - weights * read(
                    per_query(deltas, s, head), 0, queries
                )
                key_total = gather(plan, key_total, dscores, q)
            await_stage()
        write(by_key(dk, p, s, key_head), keys, own_columns(0, size), key_total * p.scale, 2)
        write(by_key(dv, p, s, key_head), keys, own_columns(0, size), value_total, 2)

    return _kernel(kernel, plan, 2)


def _columns(part: Columns) -> Any:
    return part.buffer.columns(part.start, part.width)


def _prepare(
    problem: protocol.Attention, log_sum_exp: DeviceArray
) -> tuple[tuple[bool, int, bool], tuple[Any, ...]]:
    """The kernels' choices, and a `Problem`'s arguments."""
    queries, keys, values, query_spans, key_spans, head_size = problem[:6]
    if head_size > HEAD_SIZES[-1]:
        raise InputError(
            f"on cuda a head has at most {HEAD_SIZES[-1]} features, not {head_size}: use more heads"
        )
    edges = head_size
    for part in (queries, keys, values):
        edges |= part.start | part.buffer.shape[1]
    size = max(HEAD_SIZES[0], 1 << (head_size - 1).bit_length())
    short = max(query_spans.longest, key_spans.longest) <= _SHORT
    tokens, heads = log_sum_exp.shape
    return (edges % RUN == 0 and problem.bias is None, size, short), (
        *(*_columns(queries), *_columns(keys), *_columns(values)),
        *(*query_spans.bounds.matrix, *key_spans.bounds.matrix, log_sum_exp.address, heads, tokens, tokens),
        *(head_size, queries.width // keys.width, problem.scale, problem.behind, problem.ahead),
        *(*matrix(problem.bias), *problem.bias_strides, *dropout_arguments(problem.dropout)),
    )


def _grid(
    spans: protocol.Spans, heads: int, choices: tuple[bool, int, bool]
) -> tuple[tuple[int, int, int], int]:
    tiles = blocks_for(spans.longest, _kept_rows(*choices[1:]))
    return (spans.bounds.shape[0] * tiles, heads, 1), tiles


def attention(gpu: Gpu, problem: protocol.Attention, out: DeviceArray, log_sum_exp: DeviceArray) -> None:
    choices, arguments = _prepare(problem, log_sum_exp)
    grid, tiles = _grid(problem.query_spans, log_sum_exp.shape[1], choices)
    gpu.launch((attention_kernel, *choices), grid, *arguments, tiles, *out.matrix)


def attention_backward(
    gpu: Gpu,
    problem: protocol.Attention,
    out: DeviceArray,
    log_sum_exp: DeviceArray,
    dout: DeviceArray,
    gradients: tuple[Columns, Columns, Columns],
) -> None:
    choices, arguments = _prepare(problem, log_sum_exp)
    tokens, heads = log_sum_exp.shape
    deltas, (dq, dk, dv) = gpu.memory.empty((heads, tokens), "float32"), map(_columns, gradients)
    grid, tiles = _grid(problem.query_spans, heads, choices)
    gpu.launch(
        (query_gradient_kernel, *choices),
        grid,
        *arguments,
        tiles,
        *out.matrix,
        *dout.matrix,
        *deltas.matrix,
        *dq,
    )
    grid, tiles = _grid(problem.key_spans, problem.keys.width // problem.head_size, choices)
    gpu.launch(
        (key_gradient_kernel, *choices), grid, *arguments, tiles, *dout.matrix, *deltas.matrix, *dk, *dv
    )
