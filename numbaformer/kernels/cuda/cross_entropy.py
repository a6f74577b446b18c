"""The vocabulary projection and its loss, with a block to a row of logits."""

import math
from typing import Any

from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.gemm.linear import linear, linear_input_gradient, linear_weight_gradient
from numbaformer.kernels.cuda.runtime.jit import branching
from numbaformer.kernels.cuda.runtime.launch import (
    Activations,
    Floats,
    Gpu,
    Integers,
    Kernel,
    Variant,
    ceil_div,
)
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import ITEM_SIZES, read, write, write_if
from numbaformer.kernels.cuda.simd.threads import (
    BLOCK,
    SCRATCH_BYTES,
    block,
    block_maximum,
    block_sum,
    thread,
)
from numbaformer.kernels.cuda.simd.tile import (
    LOWEST,
    across,
    exp,
    full,
    log,
    maximum,
    row_maxima,
    row_sums,
    where,
    zeros,
)
from numbaformer.kernels.protocol import Epilogue, Weight

CHUNK_BYTES = 96 << 20  # of logits at a time: enough rows for the three GEMMs to fill the GPU
STEP = BLOCK * RUN


@branching
def softmax_terms(logits: Activations, row: Any, classes: Any) -> Any:
    """A row's largest logit, the log of the sum of exp(logit - largest), and the sum of its logits."""
    top, total, plain = full(LOWEST, 1, 1), zeros(1, 1), zeros(1, 1)
    for first in range(thread() * RUN, classes, STEP):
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
            for first in range(thread() * RUN, classes, STEP):
                columns = across(first, RUN)
                wanted = even + where(columns == target, sure, 0.0)
                gradient = (exp(read(logits, row, columns, RUN) - top - log_total) - wanted) * scale
                write(logits, row, columns, where(columns < classes, gradient, 0.0), RUN)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def softmax_loss(
    gpu: Gpu,
    logits: DeviceArray,
    targets: DeviceArray,
    smoothing: float,
    scale: float,
    losses: DeviceArray,
    backward: bool,
    classes: int | None = None,
) -> None:
    """Any columns past `classes` are padding."""
    rows, width = logits.shape
    arguments = *logits.matrix, classes or width, *targets.matrix, smoothing, scale, *losses.matrix, backward
    gpu.launch((cross_entropy_kernel, width % RUN == 0), (rows, 1, 1), *arguments)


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
    tokens, classes = x.shape[0], weight.shape[0]
    padded = ceil_div(classes, RUN) * RUN  # the GEMMs put zeros there, and ignore them
    chunks = max(1, ceil_div(tokens * padded * ITEM_SIZES[gpu.dtype], CHUNK_BYTES))
    size = max(1, ceil_div(tokens, chunks))
    scratch = gpu.memory.empty((size, padded), gpu.dtype)
    for first in range(0, tokens, size):
        count = min(size, tokens - first)
        rows, logits = x.rows(first, count), scratch.rows(0, count)
        linear(gpu, rows, weight, bias, logits, Epilogue())
        own_targets, own_losses = targets.rows(first, count), losses.rows(first, count)
        softmax_loss(gpu, logits, own_targets, smoothing, scale, own_losses, dx is not None, classes)
        if dx is not None:
            linear_input_gradient(gpu, logits, weight, dx.rows(first, count), Epilogue())
            linear_weight_gradient(gpu, logits, rows, weight, bias)
