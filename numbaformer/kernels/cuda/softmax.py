"""Kernels over a row of logits, with a block to a row: the cross-entropy, and search's best candidates."""

import math
from typing import Any

from numbaformer.kernels.cuda.access import read, write, write_if
from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.linear import linear, linear_input_gradient, linear_weight_gradient
from numbaformer.kernels.cuda.lowering import branching
from numbaformer.kernels.cuda.memory import ITEM_SIZES, DeviceArray
from numbaformer.kernels.cuda.program import Activations, Floats, Gpu, Integers, Kernel, Variant, blocks_for
from numbaformer.kernels.cuda.threads import (
    BLOCK,
    SCRATCH_BYTES,
    block,
    block_maximum,
    block_minimum,
    block_sum,
    thread,
)
from numbaformer.kernels.cuda.tile import (
    LOWEST,
    across,
    exp,
    fold,
    full,
    log,
    maximum,
    minimum,
    row_maxima,
    row_sums,
    where,
    zeros,
)
from numbaformer.kernels.protocol import Epilogue, Weight

CHUNK_BYTES = 96 << 20  # of logits at a time: enough rows for the three products to fill the GPU
_STEP = BLOCK * RUN


@branching
def softmax_terms(logits: Activations, row: Any, classes: Any) -> Any:
    """A row's largest logit, the log of the sum of exp(logit - largest), and the sum of its logits."""
    top, total, plain = full(LOWEST, 1, 1), zeros(1, 1), zeros(1, 1)
    for first in range(thread() * RUN, classes, _STEP):
        columns = across(first, RUN)
        values = read(logits, row, columns, RUN)
        plain += row_sums(values)  # any padding holds zeros
        values = where(columns < classes, values, -math.inf)
        higher = maximum(top, row_maxima(values))
        total = total * exp(top - higher) + row_sums(exp(values - higher))
        top = higher
    largest = block_maximum(top)
    return largest, log(block_sum(total * exp(top - largest))), block_sum(plain)


def cross_entropy_kernel(variant: Variant) -> Kernel:
    def kernel(
        logits: Activations,
        classes: int,
        targets: Integers,
        smoothing: float,
        scale: float,
        losses: Floats,
        backward: int,
    ) -> None:
        """If `backward`, the logits become their own gradient: scale · (softmax - the smoothed target)."""
        row = block()[0]
        target, even = read(targets, 0, row), full(smoothing, 1, 1) / classes
        chosen, sure = read(logits, row, target), 1.0 - full(smoothing, 1, 1)
        top, log_total, plain = softmax_terms(logits, row, classes)
        loss = log_total + sure * (top - chosen) + (top - plain / classes) * smoothing
        write_if(thread() == 0, losses, 0, row, loss)
        if backward:
            for first in range(thread() * RUN, classes, _STEP):
                columns = across(first, RUN)
                wanted = even + where(columns == target, sure, 0.0)
                gradient = (exp(read(logits, row, columns, RUN) - top - log_total) - wanted) * scale
                write(logits, row, columns, where(columns < classes, gradient, 0.0), RUN)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def cross_entropy(
    gpu: Gpu,
    x: DeviceArray,
    weight: Weight,
    bias: Weight | None,
    targets: DeviceArray,
    smoothing: float,
    scale: float,
    losses: DeviceArray,
    dx: DeviceArray | None,
) -> None:
    tokens, classes = x.shape[0], weight.data.shape[0]
    padded = blocks_for(classes, RUN) * RUN  # the products put zeros there, and ignore them
    chunks = max(1, blocks_for(tokens * padded * ITEM_SIZES[gpu.dtype], CHUNK_BYTES))
    size = max(1, blocks_for(tokens, chunks))
    scratch = gpu.memory.empty((size, padded), gpu.dtype)
    for first in range(0, tokens, size):
        count = min(size, tokens - first)
        rows, logits = x.rows(first, count), scratch.rows(0, count)
        linear(gpu, rows, weight, bias, logits, Epilogue())
        gpu.launch(
            (cross_entropy_kernel, True),
            (count, 1, 1),
            *(*logits.matrix, classes, *targets.rows(first, count).matrix, smoothing, scale),
            *(*losses.rows(first, count).matrix, dx is not None),
        )
        if dx is not None:
            linear_input_gradient(gpu, logits, weight, dx.rows(first, count), Epilogue())
            linear_weight_gradient(gpu, logits, rows, weight, bias)


def lowest_where(condition: Any, columns: Any, otherwise: Any) -> Any:
    return fold(where(condition, columns, otherwise), minimum)


def best_candidates_kernel(variant: Variant) -> Kernel:
    def kernel(logits: Activations, ids: Integers, log_probs: Floats) -> None:
        """Each round finds the best of the logits that rank below the last round's."""
        row, classes = block()[0], logits.columns
        top, log_total, _ = softmax_terms(logits, row, classes)
        last, last_id = full(math.inf, 1, 1), full(-1, 1, 1)
        for rank in range(ids.columns):
            best, best_id = full(-math.inf, 1, 1), full(classes, 1, 1)
            for first in range(thread() * RUN, classes, _STEP):
                columns = across(first, RUN)
                values = maximum(read(logits, row, columns, RUN), -math.inf)  # NaN ranks last
                left = (columns < classes) & ((values < last) | ((values == last) & (columns > last_id)))
                here = row_maxima(where(left, values, -math.inf))
                here_id = lowest_where(left & (values == here), columns, classes)
                best_id = where((here > best) | (best_id == classes), here_id, best_id)
                best = maximum(best, here)
            last = block_maximum(best)
            last_id = block_minimum(where(best == last, best_id, classes))
            write_if(thread() == 0, ids, row, rank, last_id)
            write_if(thread() == 0, log_probs, row, rank, last - top - log_total)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def best_candidates(gpu: Gpu, logits: DeviceArray, ids: DeviceArray, log_probs: DeviceArray) -> None:
    rows, classes = logits.shape
    kernel = best_candidates_kernel, classes % RUN == 0
    gpu.launch(kernel, (rows, 1, 1), *logits.matrix, *ids.matrix, *log_probs.matrix)
