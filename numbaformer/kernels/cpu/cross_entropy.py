"""The vocabulary projection and its loss, a chunk of rows at a time, so that all the logits never exist."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.gemm.linear import Gemm
from numbaformer.kernels.cpu.gemm.storage import Storage
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, load_part, store_part
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW, count_from, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import Buffer, Epilogue, Weight

_CHUNK_LOGITS = 1 << 21  # 8 MB, which stays in L3 between the three GEMMs
_FEWEST_ROWS = 192  # each chunk reads the weight and its gradient again, which fewer rows would not repay


class SoftmaxJob(NamedTuple):
    logits: Floats  # replaced by their gradients, if those are wanted
    targets: Integers
    losses: Floats
    smoothing: float
    scale: float
    wants_gradients: bool
    rows: int
    classes: int
    task_rows: int


@inline
def _largest(values: Floats, count: int) -> float:
    """The maximum, NaN aside."""
    running_max = full(-math.inf, ROW)
    for i in range(0, count, NR):
        running_max = maximum(load_part(values + i, ROW, count - i, -math.inf), running_max)
    peak: float = lane_maximum(running_max)
    return peak


@Kernel
def _softmax_loss(job: SoftmaxJob, task: int, scratch: Floats) -> None:
    classes, smoothing = job.classes, job.smoothing
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        logits, target = job.logits + row * classes, job.targets[row]
        peak = _largest(logits, classes)
        loss = (1.0 - smoothing) * (peak - logits[target])
        running_sum = gaps = full(0.0, ROW)
        for i in range(0, classes, NR):
            gap = load_part(logits + i, ROW, classes - i, peak) - peak
            weights = maths.exp2(gap * maths.LOG2_E)
            if i + NR > classes:
                weights = maths.where(count_from(i, ROW) < classes, weights, 0.0)
            gaps += gap
            running_sum += weights
            store_part(logits + i, weights, classes - i)
        total = lane_sum(running_sum)
        if smoothing > 0:
            loss -= smoothing * lane_sum(gaps) / classes
        job.losses[row] = loss + math.log(total)
        if job.wants_gradients:
            factor, floor = job.scale / total, job.scale * smoothing / classes
            at_target = job.scale * (logits[target] / total - (1.0 - smoothing)) - floor
            for i in range(0, classes, NR):
                store_part(logits + i, load_part(logits + i, ROW, classes - i) * factor - floor, classes - i)
            logits[target] = at_target


def softmax_loss(
    logits: Buffer, targets: Buffer, smoothing: float, scale: float, losses: Buffer, backward: bool
) -> None:
    rows, classes = logits.shape
    job = SoftmaxJob(
        logits, targets, losses, smoothing, scale, backward, rows, classes, rows_per_task(classes)
    )
    _softmax_loss(job, ceil_div(rows, job.task_rows))


def chunks_of_logits(tokens: int, classes: int, unit: int) -> Iterator[tuple[slice, Buffer]]:
    """Each chunk's rows, and room for their logits. All but the last are a multiple of `unit` rows."""
    if not tokens:
        return
    most = max(_FEWEST_ROWS, _CHUNK_LOGITS // classes)
    chunk = ceil_div(ceil_div(tokens, ceil_div(tokens, most)), unit) * unit
    # One size serves all but small batches, or the pool would keep a large block for each.
    block = empty((ceil_div(most, unit) * unit if 4 * tokens > most else tokens, classes))
    for first in range(0, tokens, chunk):
        yield slice(first, first + chunk), block[: min(chunk, tokens - first)]


def cross_entropy(
    gemm: Gemm,
    storage: Storage,
    x: Buffer,
    weight: Weight,
    bias: Weight | None,
    targets: Buffer,
    smoothing: float,
    scale: float,
    losses: Buffer,
    dx: Buffer | None,
) -> None:
    for part, logits in chunks_of_logits(len(x), weight.shape[0], 2 * MR):
        storage.linear(x[part], weight, bias, logits, Epilogue())
        softmax_loss(logits, targets[part], smoothing, scale, losses[part], dx is not None)
        if dx is not None:
            storage.linear_input_gradient(logits, weight, dx[part], Epilogue())
            gemm.linear_weight_gradient(logits, x[part], weight, bias)
