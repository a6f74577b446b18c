"""Attention's forward pass. A block keeps queries, and the keys and values stream past them."""

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.attention.blocks import (
    Case,
    Problem,
    against,
    await_stage,
    block_grid,
    by_key,
    by_query,
    fetch,
    gather,
    keep,
    kernel_of,
    key_head_of,
    masked,
    own_queries,
    per_query,
    plan_for,
    prepare,
    stage,
)
from numbaformer.kernels.cuda.epilogue import dropout_factors
from numbaformer.kernels.cuda.gemm.microkernel import own_columns, own_rows, quad_maxima, quad_sums
from numbaformer.kernels.cuda.runtime.launch import Activations, Gpu, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import await_copies, write, write_if
from numbaformer.kernels.cuda.simd.threads import block, lane, warp
from numbaformer.kernels.cuda.simd.tile import LOWEST, exp, full, log, maximum, row_sums, where, zeros


def attention_kernel(variant: Variant, case: Case) -> Kernel:
    plan = plan_for(variant, case)
    (size, _, drops, _), kept, step, own_size = case, plan.kept, plan.step, plan.size // 4

    def kernel(p: Problem, tiles: int, out: Activations) -> None:
        s, first, low, high = own_queries(p, kept, tiles)
        if first >= s.queries:
            return
        head, queries = block()[1], own_rows(first + warp() * 16, 16)
        key_head = key_head_of(p, head)
        keys, values = by_key(p.keys, p, s, key_head), by_key(p.values, p, s, key_head)
        q = keep(plan, 0, by_query(p.queries, p, s, head), first)
        fetch(plan, 0, keys, values, low)
        running_max, running_sum, gathered = full(LOWEST, 2, 1), zeros(2, 1), zeros(2, own_size)
        for iteration in range((high - low + step - 1) // step):
            start = low + iteration * step
            await_stage(plan)
            if start + step < high:
                fetch(plan, iteration + 1, keys, values, start + step)
            k, v = stage(plan, iteration)
            columns = own_columns(start, step)
            corners = (first, first + kept - 1, start, start + step - 1)
            scores = masked(plan, against(plan, q, k), p, s, head, queries, columns, corners)
            higher = maximum(running_max, quad_maxima(scores))
            weights, rescale = exp(scores - higher), exp(running_max - higher)
            running_max, running_sum = higher, running_sum * rescale + row_sums(weights)
            if drops:
                weights *= dropout_factors(p.dropout, queries + s.first_query, head, columns)
            gathered = gather(plan, gathered * rescale, weights, v)
        await_copies(0)
        running_sum = quad_sums(running_sum)
        running_sum = where(running_sum == 0.0, 1.0, running_sum)  # a query that sees nothing
        write(by_query(out, p, s, head), queries, own_columns(0, size), gathered * (1.0 / running_sum), 2)
        write_if(
            lane() % 4 == 0, per_query(p.log_sum_exp, s, head), 0, queries, running_max + log(running_sum)
        )

    return kernel_of(kernel, plan, 1)


def attention(gpu: Gpu, problem: protocol.Attention, out: DeviceArray, log_sum_exp: DeviceArray) -> None:
    aligned, case, arguments = prepare(gpu, problem, log_sum_exp)
    grid, tiles = block_grid(problem.query_spans, log_sum_exp.shape[1], case)
    gpu.launch((attention_kernel, aligned, case), grid, *arguments, tiles, *out.matrix)
