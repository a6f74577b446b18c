"""Attention for one query a sequence, as in a decoding step. It reads the KV cache where it lies.

A block takes one head of one sequence. A few adjacent lanes share a key, each with a run of its features,
and every such team keeps an online softmax over its own keys. The teams are merged at the end.
"""

import math
from typing import Any

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.attention.blocks import (
    Case,
    Problem,
    Sequence,
    add_bias,
    allowed,
    by_query,
    key_head_of,
    own_queries,
    per_query,
    plan_for,
    prepare,
)
from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.runtime.launch import Activations, Gpu, Integers, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import Matrix, read, shared, shared_bytes, window, write, write_if
from numbaformer.kernels.cuda.simd.threads import (
    BLOCK,
    SCRATCH_BYTES,
    block,
    block_maximum,
    block_sum,
    lane_sums,
    thread,
)
from numbaformer.kernels.cuda.simd.tile import (
    LOWEST,
    across,
    column_sums,
    down,
    exp,
    full,
    log,
    maximum,
    row_maxima,
    where,
    zeros,
)

_KEYS = 4  # that a team has in flight


def rows_of(key_rows: Integers, s: Sequence, keys: Any, seen: Any) -> Any:
    """Where these keys lie, or -1, which reads as zeros."""
    places = where(seen, keys + s.first_key, -1)
    return where(seen & key_rows.present, read(key_rows, 0, places), places)


def head_of(x: Matrix, p: Problem, key_head: Any) -> Matrix:
    return window(x, 0, x.rows, key_head * p.head_size, p.head_size)


def decode_kernel(variant: Variant, case: Case) -> Kernel:
    plan, size = plan_for(variant, case), case.size
    lanes = size // RUN
    teams = BLOCK // lanes

    def kernel(p: Problem, key_rows: Integers, out: Activations) -> None:
        s, _, low, high = own_queries(p, 1, 1)
        if s.queries == 0:
            return
        head, team, features = block()[1], thread() // lanes, across(thread() % lanes * RUN, RUN)
        keys, values = head_of(p.keys, p, key_head_of(p, head)), head_of(p.values, p, key_head_of(p, head))
        q = read(by_query(p.queries, p, s, head), 0, features, RUN) * p.scale
        running_max, running_sum, gathered = full(LOWEST, 1, 1), zeros(1, 1), zeros(1, RUN)
        for start in range(low, high, _KEYS * teams):
            own = down(start + team, _KEYS, teams)
            seen = allowed(p, s, 0, own)
            rows = rows_of(key_rows, s, own, seen)
            k, v = read(keys, rows, features, RUN), read(values, rows, features, RUN)
            scores = where(seen, add_bias(plan, lane_sums(q * k, lanes), p, s, head, 0, own), -math.inf)
            higher = maximum(running_max, row_maxima(scores.T))
            weights, rescale = exp(scores - higher), exp(running_max - higher)
            running_max, running_sum = higher, running_sum * rescale + column_sums(weights)
            gathered = gathered * rescale + column_sums(weights * v)

        highest = block_maximum(running_max)
        by_team, rescale = shared(SCRATCH_BYTES, "float32", teams, size), exp(running_max - highest)
        write(by_team, team, features, gathered * rescale, RUN)
        total = block_sum(running_sum * rescale) * (1 / lanes)  # whose barrier covers that write
        total = where(total == 0.0, 1.0, total)  # a query that sees nothing
        if thread() < size:
            result = column_sums(read(by_team, down(0, teams), thread())) / total
            write(by_query(out, p, s, head), 0, thread(), result)
        write_if(thread() == 0, per_query(p.log_sum_exp, s, head), 0, 0, highest + log(total))

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES + shared_bytes("float32", teams, size))


def attend_once(gpu: Gpu, problem: protocol.Attention, out: DeviceArray, log_sum_exp: DeviceArray) -> None:
    aligned, case, arguments = prepare(gpu, problem, log_sum_exp)
    grid = problem.query_spans.bounds.shape[0], log_sum_exp.shape[1], 1
    kernel = decode_kernel, aligned, case._replace(short=True)  # one serves every length
    gpu.launch(kernel, grid, *arguments, *matrix(problem.key_rows), *out.matrix)
