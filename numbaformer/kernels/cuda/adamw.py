"""Clipping and AdamW, in two passes over the flat buffers."""

from typing import Any, NamedTuple

from numpy import float32

from numbaformer.kernels.cuda.runtime.launch import Floats, Gpu, Halves, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import ABSENT, DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, write, write_if
from numbaformer.kernels.cuda.simd.threads import BLOCK, SCRATCH_BYTES, block, block_sum, blocks, thread
from numbaformer.kernels.cuda.simd.tile import across, minimum, scalar, sqrt, where, zeros
from numbaformer.kernels.cuda.twins import twin_address
from numbaformer.kernels.protocol import AdamWStep

_LINE = 4  # the flat buffers are seen as rows of this many floats, one to a thread at a time
_MOST_BLOCKS = 4 * BLOCK  # so that one read by each thread gathers every block's share of the norm
_LARGEST = 3.4e38


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    rest1: float  # 1 - beta1, found in float64
    rest2: float
    correction1: float
    correction2: float
    eps: float
    decay: float  # what the decayed weights are multiplied by
    decayed_lines: int
    clip_norm: float


def squares_kernel(variant: Variant) -> Kernel:
    def kernel(gradients: Floats, shares: Floats) -> None:
        sums = zeros(1, _LINE)
        for line in range(block()[0] * BLOCK + thread(), gradients.rows, blocks() * BLOCK):
            gradient = read(gradients, line, across(0, _LINE), _LINE)
            sums += gradient * gradient
        write_if(thread() == 0, shares, 0, block()[0], block_sum(sums))

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def update(
    line: Any,
    norm: Any,
    step: Settings,
    values: Floats,
    gradients: Floats,
    first: Floats,
    second: Floats,
    twin: Halves,
) -> None:
    own = across(0, _LINE)
    w, g, m, v = (read(flat, line, own, _LINE) for flat in (values, gradients, first, second))
    g = g * minimum(step.clip_norm / (norm + 1e-6), 1.0)
    m = m * step.beta1 + g * step.rest1
    v = v * step.beta2 + g * g * step.rest2
    w = w * where(line < step.decayed_lines, step.decay, 1.0)
    w = w - m / step.correction1 * step.lr / (sqrt(v / step.correction2) + step.eps)
    for flat, new in ((values, w), (twin, w), (first, m), (second, v)):
        write(flat, line, own, new, _LINE)


def adamw_kernel(variant: Variant) -> Kernel:
    def kernel(
        values: Floats,
        gradients: Floats,
        first: Floats,
        second: Floats,
        twin: Halves,
        shares: Floats,
        norm_out: Floats,
        step: Settings,
    ) -> None:
        norm = scalar(sqrt(block_sum(read(shares, 0, across(thread() * 4, 4)))))
        start = block()[0] * BLOCK + thread()
        write_if(start == 0, norm_out, 0, 0, norm)
        for line in range(start, values.rows, blocks() * BLOCK):
            if norm < float32(_LARGEST):
                update(line, norm, step, values, gradients, first, second, twin)
            write(gradients, line, across(0, _LINE), zeros(1, _LINE), _LINE)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def adamw(
    gpu: Gpu,
    values: DeviceArray,
    gradients: DeviceArray,
    moments: tuple[DeviceArray, DeviceArray],
    step: AdamWStep,
    norm: DeviceArray,
) -> None:
    lines = values.shape[0] // _LINE
    grid = max(1, min(_MOST_BLOCKS, ceil_div(lines, BLOCK))), 1, 1
    shares = gpu.memory.empty(grid[:1], "float32")
    flats = [part for flat in (values, gradients, *moments) for part in (flat.address, lines, _LINE, _LINE)]
    twin = ABSENT if values.base.twin is None else (twin_address(values), lines, _LINE, _LINE)
    settings = Settings(
        *(
            step.lr,
            step.beta1,
            step.beta2,
            1 - step.beta1,
            1 - step.beta2,
            step.correction1,
            step.correction2,
        ),
        *(step.eps, 1 - step.lr * step.weight_decay, step.decayed // _LINE, min(step.clip_norm, _LARGEST)),
    )
    gpu.launch((squares_kernel, True), grid, *flats[4:8], *shares.matrix)
    gpu.launch((adamw_kernel, True), grid, *flats, *twin, *shares.matrix, *norm.matrix, *settings)
