"""Element-wise arithmetic with broadcasting, and sums along either axis."""

import math
from typing import Any, NamedTuple

from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cuda.epilogue import RUN, grid_of_runs, own_run
from numbaformer.kernels.cuda.partials import COLUMNS, SHARED_BYTES, add_up
from numbaformer.kernels.cuda.runtime.jit import branching, for_tiles
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write, write_if
from numbaformer.kernels.cuda.simd.threads import WARPS, block, lane, lane_sums, over_lanes, warp
from numbaformer.kernels.cuda.simd.tile import (
    across,
    full,
    log,
    maximum,
    row_maxima,
    sqrt,
    where,
    zeros,
)
from numbaformer.kernels.protocol import (
    ADD,
    DIVIDE,
    EXP,
    LOG,
    MULTIPLY,
    SIGMOID,
    SIGMOID_SLOPE,
    SILU,
    SILU_SLOPE,
    SUBTRACT,
    Weight,
)

sigmoid, sigmoid_slope = for_tiles(maths.sigmoid), for_tiles(maths.sigmoid_slope)
silu, silu_slope, exp = for_tiles(maths.silu), for_tiles(maths.silu_slope), for_tiles(maths.exp)


class Operand(NamedTuple):
    """Those of its three parts that are absent read as 0."""

    buffer: Activations
    weight: Floats
    number: float
    is_wide: int  # or else one element stands for a whole row


def value_of(operand: Operand, row: Any, columns: Any) -> Any:
    own = columns * operand.is_wide
    return read(operand.buffer, row, own, RUN) + read(operand.weight, 0, own, RUN) + operand.number


def square_root(x: Any) -> Any:
    return sqrt(x)


@branching
def function_of(operator: int, a: Any) -> Any:
    if operator == SIGMOID:
        a = sigmoid(a)
    elif operator == SIGMOID_SLOPE:
        a = sigmoid_slope(a)
    elif operator == SILU:
        a = silu(a)
    elif operator == SILU_SLOPE:
        a = silu_slope(a)
    elif operator == EXP:
        a = exp(a)
    elif operator == LOG:
        a = log(a)
    elif operator != MULTIPLY:
        a = square_root(a)
    return a


def arithmetic_kernel(variant: Variant) -> Kernel:
    def kernel(operator: int, left: Operand, right: Operand, out: Activations) -> None:
        row, columns = own_run(out.columns)
        a, b = value_of(left, row, columns), value_of(right, row, columns)
        if operator == ADD:
            a = a + b
        elif operator == SUBTRACT:
            a = a - b
        elif operator == DIVIDE:
            a = a / b
        else:
            a = function_of(operator, a) * b
        write(out, row, columns, a, RUN)

    return Kernel(kernel)


def warp_reduction(sums: Any, maxima: Any) -> tuple[Any, Any]:
    return lane_sums(sums), over_lanes(row_maxima(maxima), maximum)


def reduce_rows_kernel(variant: Variant) -> Kernel:
    def kernel(x: Activations, out: Activations, is_maximum: int) -> None:
        """A warp to a row."""
        row, sums, maxima = block()[0] * WARPS + warp(), zeros(1, RUN), full(-math.inf, 1, RUN)
        for first in range(0, x.columns, 32 * RUN):
            columns = across(first + lane() * RUN, RUN)
            values = read(x, row, columns, RUN)
            sums, maxima = sums + values, maximum(maxima, where(columns < x.columns, values, -math.inf))
        total, largest = warp_reduction(sums, maxima)
        write_if(lane() == 0, out, row, 0, largest if is_maximum else total)

    return Kernel(kernel)


def column_sums_kernel(variant: Variant) -> Kernel:
    def kernel(dy: Activations, total: Floats) -> None:
        add_up(dy, total, block()[0] * COLUMNS)

    return Kernel(kernel, shared_bytes=SHARED_BYTES)


def arithmetic(gpu: Gpu, operator: int, a: protocol.Operand, b: protocol.Operand, out: DeviceArray) -> None:
    arguments, aligned = list[float](), out.shape[1] % RUN == 0
    for buffer, weight, number in (a, b):
        rows, shared = matrix(buffer), matrix(weight.data if weight else None)
        is_wide = 1 not in (rows[2], shared[2])
        arguments += [*rows, *shared, number, is_wide]
        aligned &= is_wide
    gpu.launch((arithmetic_kernel, aligned), grid_of_runs(*out.shape), operator, *arguments, *out.matrix)


def reduce_rows(gpu: Gpu, x: DeviceArray, out: DeviceArray, is_maximum: bool) -> None:
    rows, width = x.shape
    gpu.launch(
        (reduce_rows_kernel, width % RUN == 0),
        (ceil_div(rows, WARPS), 1, 1),
        *x.matrix,
        *out.matrix,
        is_maximum,
    )


def add_column_sums(gpu: Gpu, dy: DeviceArray, weight: Weight) -> None:
    width, total = dy.shape[1], weight.grad
    assert total is not None
    gpu.launch(
        (column_sums_kernel, width % RUN == 0), (ceil_div(width, COLUMNS), 1, 1), *dy.matrix, *total.matrix
    )
