"""LayerNorm and RMSNorm, with a warp to a row. Later passes over a row find it in the L1 cache."""

from typing import Any

from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.partials import add_partials
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write, write_if
from numbaformer.kernels.cuda.simd.threads import (
    BLOCK,
    WARPS,
    block,
    blocks,
    lane,
    lane_sums,
    thread,
    warp,
)
from numbaformer.kernels.cuda.simd.tile import Tile, across, column_sums, down, row_sums, rsqrt, where, zeros
from numbaformer.kernels.protocol import Norm

_STEP = 32 * RUN  # columns that a warp reads at once
_GROUP = 2 * WARPS  # rows that a block takes at once in the backward pass
_MOST_PARTS = 512


def warp_means(sums: Tile, width: Any) -> Any:
    return lane_sums(sums) / width


def layer_norm_kernel(variant: Variant) -> Kernel:
    def kernel(
        x: Activations,
        weight: Floats,
        bias: Floats,
        eps: float,
        is_centred: int,
        out: Activations,
        statistics: Floats,
    ) -> None:
        row, width, own = block()[0] * WARPS + warp(), x.columns, across(lane() * RUN, RUN)
        # Summing distances from the first element keeps a large common offset from costing precision.
        centred_width = width if is_centred else 0  # RMSNorm takes the mean to be 0
        origin, sums = read(x, row, 0 if is_centred else -1), zeros(1, RUN)
        for first in range(0, centred_width, _STEP):
            sums += where(own + first < width, read(x, row, own + first, RUN) - origin, 0.0)
        offset, squares = warp_means(sums, width), zeros(1, RUN)
        for first in range(0, width, _STEP):
            centred = where(own + first < width, read(x, row, own + first, RUN) - origin - offset, 0.0)
            squares += centred * centred
        scale = rsqrt(warp_means(squares, width) + eps)
        for first in range(0, width, _STEP):
            columns = own + first
            normal = (read(x, row, columns, RUN) - origin - offset) * scale
            write(
                out, row, columns, normal * read(weight, 0, columns, RUN) + read(bias, 0, columns, RUN), RUN
            )
        write_if(lane() == 0, statistics, row, 0, origin + offset)
        write_if(lane() == 0, statistics, row, 1, scale)

    return Kernel(kernel)


def normalised(x: Activations, statistics: Floats, rows: Any, columns: Any, run: int) -> Any:
    return (read(x, rows, columns, run) - read(statistics, rows, 0)) * read(statistics, rows, 1)


def layer_norm_backward_kernel(variant: Variant) -> Kernel:
    def kernel(
        dy: Activations,
        x: Activations,
        weight: Floats,
        statistics: Floats,
        residual: Activations,
        dx: Activations,
        weight_parts: Floats,
        bias_parts: Floats,
        centring: float,  # 1 for LayerNorm, 0 for RMSNorm
    ) -> None:
        part, width, own = block()[0], x.columns, across(lane() * RUN, RUN)
        for group in range(part * _GROUP, x.rows, blocks() * _GROUP):
            # With n the normalised row and g = dy · weight: dx = (g - mean(g) - n · mean(g · n)) / deviation.
            rows, sums, products = down(group + 2 * warp(), 2), zeros(2, 1), zeros(2, 1)
            for first in range(0, width, _STEP):
                g = read(dy, rows, own + first, RUN) * read(weight, 0, own + first, RUN)
                sums += row_sums(g)
                products += row_sums(g * normalised(x, statistics, rows, own + first, RUN))
            mean = warp_means(sums, width) * centring
            slope = warp_means(products, width)
            scale = read(statistics, rows, 1)
            for first in range(0, width, _STEP):
                columns = own + first
                g = read(dy, rows, columns, RUN) * read(weight, 0, columns, RUN)
                centred = g - mean - normalised(x, statistics, rows, columns, RUN) * slope
                write(dx, rows, columns, centred * scale + read(residual, rows, columns, RUN), RUN)

            # Now a thread takes two columns of the whole group, and adds to what its earlier groups left.
            earlier = part if group >= blocks() * _GROUP else -1
            for first in range(2 * thread(), width, 2 * BLOCK):
                pair = across(first, 2)
                dweight, dbias = read(weight_parts, earlier, pair, 2), read(bias_parts, earlier, pair, 2)
                for half in range(group, group + _GROUP, WARPS):
                    gradients = read(dy, down(half, WARPS), pair, 2)
                    dweight += column_sums(gradients * normalised(x, statistics, down(half, WARPS), pair, 2))
                    dbias += column_sums(gradients)
                write(weight_parts, part, pair, dweight, 2)
                write(bias_parts, part, pair, dbias, 2)

    return Kernel(kernel, resident=3)


def layer_norm(gpu: Gpu, x: DeviceArray, norm: Norm, out: DeviceArray, statistics: DeviceArray) -> None:
    (rows, width), (weight, bias, eps, centred) = x.shape, norm
    arguments = (
        *x.matrix,
        *weight.data.matrix,
        *matrix(bias.data if bias else None),
        eps,
        centred,
        *out.matrix,
        *statistics.matrix,
    )
    gpu.launch((layer_norm_kernel, width % RUN == 0), (ceil_div(rows, WARPS), 1, 1), *arguments)


def layer_norm_backward(
    gpu: Gpu,
    dy: DeviceArray,
    x: DeviceArray,
    norm: Norm,
    statistics: DeviceArray,
    dx: DeviceArray,
    residual: DeviceArray | None,
) -> None:
    rows, width = x.shape
    parts = min(_MOST_PARTS, ceil_div(rows, _GROUP))
    weight_parts = gpu.memory.empty((parts, width), "float32")
    bias_parts = gpu.memory.empty((parts, width), "float32")
    gpu.launch(
        (layer_norm_backward_kernel, width % RUN == 0),
        (parts, 1, 1),
        *(*dy.matrix, *x.matrix, *norm.weight.data.matrix, *statistics.matrix, *matrix(residual), *dx.matrix),
        *(*weight_parts.matrix, *bias_parts.matrix, float(norm.centred)),
    )
    add_partials(gpu, weight_parts, norm.weight.grad, bias_parts, norm.bias.grad if norm.bias else None)
