"""Attention's backward pass: one kernel that keeps queries, and one that keeps keys."""

import math
from typing import Any

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.attention.blocks import (
    Case,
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
from numbaformer.kernels.cuda.partials import AT_ONCE, add_partials
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import (
    await_copies,
    read,
    shared,
    shared_bytes,
    window,
    write,
    write_if,
)
from numbaformer.kernels.cuda.simd.threads import BLOCK, barrier, block, blocks, lane, thread, warp
from numbaformer.kernels.cuda.simd.tile import across, column_sums, down, exp, minimum, row_sums, where, zeros
from numbaformer.kernels.protocol import Columns


def scores_of(dbias: Floats, p: Problem, s: Sequence, head: Any) -> Any:
    """One head of one sequence, in [heads · query tokens, longest keys]."""
    return window(
        dbias, head * p.log_sum_exp.columns + s.first_query, s.queries, 0, minimum(s.keys, dbias.columns)
    )


def bias_gradient_kernel(variant: Variant) -> Kernel:
    def kernel(p: Problem, dbias: Floats, parts: Floats) -> None:
        """A thread sums one diagonal of a head's scores, and the block then sorts its sums into buckets."""
        index, head, stripe = block()
        s, by_thread = sequence_of(p, index), shared(0, "float32", 1, BLOCK)
        dscores, shift, total = scores_of(dbias, p, s, head), s.keys - s.queries, zeros(1, 1)
        lowest = stripe * BLOCK + 1 - min(s.keys, p.behind)
        if lowest + thread() < min(s.keys, p.ahead):
            for first in range(0, s.queries, AT_ONCE):
                queries = down(first, AT_ONCE)
                total += column_sums(read(dscores, queries, queries + (shift + lowest + thread())))
        write(by_thread, 0, thread(), total)
        barrier()
        for bucket in range(thread(), p.bias.rows, BLOCK):
            total = zeros(1, 1)
            for first in range(0, BLOCK, AT_ONCE):
                own = across(first, AT_ONCE)
                sums, buckets = read(by_thread, 0, own, 4), bucket_of(p, own + lowest)
                total += row_sums(where(buckets == bucket, sums, 0.0))
            write(parts, stripe * blocks() + index, bucket * p.bias.columns + head, total)

    return Kernel(kernel, shared_bytes=shared_bytes("float32", 1, BLOCK))


def query_gradient_kernel(variant: Variant, case: Case) -> Kernel:
    plan = plan_for(variant, case)
    (size, _, drops, biased), kept, step, own_size = case, plan.kept, plan.step, plan.size // 4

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
            scores = masked(plan, against(plan, q, k), p, s, head, queries, columns, corners)
            weights = exp(scores - log_sum_exp)
            dweights = against(plan, do, v)
            if drops:
                dweights *= dropout_factors(p.dropout, queries + s.first_query, head, columns)
            dscores = weights * (dweights - delta)
            if biased:
                write(scores_of(dbias, p, s, head), queries, columns, dscores)
            total = gather(plan, total, dscores, k)
        await_copies(0)
        write(by_query(dq, p, s, head), queries, features, total * p.scale, 2)

    return kernel_of(kernel, plan, 2)


def key_gradient_kernel(variant: Variant, case: Case) -> Kernel:
    plan = plan_for(variant, case, widest=32)  # it has two accumulators
    (size, _, drops, _), kept, step, own_size = case, plan.kept, plan.step, plan.size // 4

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
                scores = masked(plan, against(plan, k, q), p, s, head, queries, keys, corners)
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
    aligned, case, arguments = prepare(gpu, problem, log_sum_exp)
    tokens, heads = log_sum_exp.shape
    deltas, (dq, dk, dv) = gpu.memory.empty((heads, tokens), "float32"), map(columns_of, gradients)
    grid, tiles = block_grid(problem.query_spans, heads, case)
    table, dbias = problem.distance_bias and problem.distance_bias.table, None
    if table and table.grad is not None:
        dbias = gpu.memory.empty((heads * tokens, problem.key_spans.longest), "float32")
    gpu.launch(
        (query_gradient_kernel, aligned, case),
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
        stripes = ceil_div(2 * problem.key_spans.longest, BLOCK)  # of the diagonals
        parts = gpu.memory.empty((stripes * sequences, buckets * heads), "float32")
        gpu.launch(
            (bias_gradient_kernel, False),
            (sequences, heads, stripes),
            *arguments,
            *dbias.matrix,
            *parts.matrix,
        )
        add_partials(gpu, parts, table.grad, parts, None)
    grid, tiles = block_grid(problem.key_spans, problem.keys.width // problem.head_size, case)
    gpu.launch(
        (key_gradient_kernel, aligned, case), grid, *arguments, tiles, *dout.matrix, *deltas.matrix, *dk, *dv
    )
