"""Attention's backward pass: one kernel that keeps queries, and one that keeps keys."""

import math
from typing import Any

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.attention.blocks import (
    Problem,
    Sequence,
    against,
    await_stage,
    block_grid,
    bucket_of,
    by_key,
    by_query,
    columns_of,
    fetch,
    gather,
    keep,
    kernel_of,
    key_head_of,
    masked,
    own_keys,
    own_queries,
    per_query,
    plan_for,
    prepare,
    sequence_of,
    stage,
)
from numbaformer.kernels.cuda.epilogue import dropout_factors
from numbaformer.kernels.cuda.gemm.microkernel import own_columns, own_rows, quad_sums
from numbaformer.kernels.cuda.partials import add_partials
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import await_copies, read, window, write, write_if
from numbaformer.kernels.cuda.simd.threads import BLOCK, SCRATCH_BYTES, block, block_sum, lane, thread, warp
from numbaformer.kernels.cuda.simd.tile import exp, minimum, scalar, where, zeros
from numbaformer.kernels.protocol import Columns


def scores_of(dbias: Floats, p: Problem, s: Sequence, head: Any) -> Any:
    """One head of one sequence, in [heads · query tokens, longest keys]."""
    return window(
        dbias, head * p.log_sum_exp.columns + s.first_query, s.queries, 0, minimum(s.keys, dbias.columns)
    )


def keep_for_bias(
    dscores: Any, dbias: Floats, p: Problem, s: Sequence, head: Any, queries: Any, keys: Any
) -> None:
    if not dbias.aligned:  # as in `add_bias`
        write(scores_of(dbias, p, s, head), queries, keys, dscores)


def bias_gradient_kernel(variant: Variant) -> Kernel:
    def kernel(p: Problem, dbias: Floats, parts: Floats) -> None:
        """A block to a sequence, head and bucket. It sums that bucket's diagonals of the scores."""
        s, head, bucket = sequence_of(p, block()[0]), block()[1], block()[2]
        dscores, shift, total = scores_of(dbias, p, s, head), s.keys - s.queries, zeros(1, 1)
        for distance in range(1 - min(s.keys, p.behind), min(s.keys, p.ahead)):
            if scalar(bucket_of(p, distance)) == bucket:
                for query in range(thread(), s.queries, BLOCK):
                    total += read(dscores, query, query + shift + distance)
        write_if(thread() == 0, parts, block()[0], bucket * p.bias.columns + head, block_sum(total))

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def query_gradient_kernel(variant: Variant, size: int, short: bool, drops: bool) -> Kernel:
    plan = plan_for(variant, size, short, drops)
    kept, step, own_size = plan.kept, plan.step, size // 4

    def kernel(
        p: Problem,
        tiles: int,
        out: Activations,
        dout: Activations,
        deltas: Floats,
        dq: Activations,
        dbias: Floats,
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
        for iteration in range((high - low + step - 1) // step):
            start = low + iteration * step
            await_stage(plan)
            if start + step < high:
                fetch(plan, iteration + 1, keys, values, start + step)
            k, v = stage(plan, iteration)
            columns = own_columns(start, step)
            corners = (first, first + kept - 1, start, start + step - 1)
            weights = exp(masked(against(plan, q, k), p, s, head, queries, columns, corners) - log_sum_exp)
            dweights = against(plan, do, v)
            if drops:
                dweights *= dropout_factors(p.dropout, queries + s.first_query, head, columns)
            dscores = weights * (dweights - delta)
            keep_for_bias(dscores, dbias, p, s, head, queries, columns)
            total = gather(plan, total, dscores, k)
        await_copies(0)
        write(by_query(dq, p, s, head), queries, features, total * p.scale, 2)

    return kernel_of(kernel, plan, 2)


def key_gradient_kernel(variant: Variant, size: int, short: bool, drops: bool) -> Kernel:
    plan = plan_for(variant, size, short, drops, widest=32)  # it has two accumulators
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
            for iteration in range((high - low + step - 1) // step):
                start = low + iteration * step
                queries = own_columns(start, step)
                # Both are read first, so that they arrive during the products.
                log_sum_exp = read(per_query(p.log_sum_exp, s, head), 0, queries)
                delta = read(per_query(deltas, s, head), 0, queries)
                await_stage(plan)
                if start + step < high:
                    fetch(plan, iteration + 1, own_q, own_dout, start + step)
                q, do = stage(plan, iteration)
                corners = (start, start + step - 1, first, first + kept - 1)
                scores = masked(against(plan, k, q), p, s, head, queries, keys, corners)
                weights = exp(scores - where(queries < s.queries, log_sum_exp, math.inf))  # padding has none
                survivors = weights
                if drops:
                    survivors = weights * dropout_factors(p.dropout, queries + s.first_query, head, keys)
                value_total = gather(plan, value_total, survivors, do)
                dscores = survivors * against(plan, v, do) - weights * delta
                key_total = gather(plan, key_total, dscores, q)
            await_stage(plan)
        write(by_key(dk, p, s, key_head), keys, own_columns(0, size), key_total * p.scale, 2)
        write(by_key(dv, p, s, key_head), keys, own_columns(0, size), value_total, 2)

    return kernel_of(kernel, plan, 2)


def attention_backward(
    gpu: Gpu,
    problem: protocol.Attention,
    out: DeviceArray,
    log_sum_exp: DeviceArray,
    dout: DeviceArray,
    gradients: tuple[Columns, Columns, Columns],
) -> None:
    choices, arguments = prepare(gpu, problem, log_sum_exp)
    tokens, heads = log_sum_exp.shape
    deltas, (dq, dk, dv) = gpu.memory.empty((heads, tokens), "float32"), map(columns_of, gradients)
    grid, tiles = block_grid(problem.query_spans, heads, choices)
    table, dbias = problem.distance_bias and problem.distance_bias.table, None
    if table and table.grad is not None:
        dbias = gpu.memory.empty((heads * tokens, problem.key_spans.longest), "float32")
    gpu.launch(
        (query_gradient_kernel, *choices),
        grid,
        *arguments,
        tiles,
        *out.matrix,
        *dout.matrix,
        *deltas.matrix,
        *dq,
        *matrix(dbias),
    )
    if table and dbias is not None:
        sequences, buckets = problem.query_spans.bounds.shape[0], table.data.shape[0]
        parts = gpu.memory.empty((sequences, buckets * heads), "float32")
        gpu.launch(
            (bias_gradient_kernel, False),
            (sequences, heads, buckets),
            *arguments,
            *dbias.matrix,
            *parts.matrix,
        )
        add_partials(gpu, parts, table.grad, parts, None)
    grid, tiles = block_grid(problem.key_spans, problem.keys.width // problem.head_size, choices)
    gpu.launch(
        (key_gradient_kernel, *choices), grid, *arguments, tiles, *dout.matrix, *deltas.matrix, *dk, *dv
    )
