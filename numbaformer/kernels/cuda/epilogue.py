"""Activation, dropout and residual on a tile: the end of a GEMM, or a kernel by themselves."""

from typing import Any, NamedTuple

from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cuda.runtime.jit import branching, for_tiles
from numbaformer.kernels.cuda.runtime.launch import Activations, Gpu, Integers, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import ABSENT, DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write
from numbaformer.kernels.cuda.simd.threads import BLOCK, block, thread
from numbaformer.kernels.cuda.simd.tile import Tile, across, as_tile, where
from numbaformer.kernels.protocol import GELU, GELU_TANH, RELU, TANH

relu, relu_slope = for_tiles(maths.relu), for_tiles(maths.relu_slope)
gelu, gelu_slope = for_tiles(maths.gelu), for_tiles(maths.gelu_slope)
gelu_tanh, gelu_tanh_slope = for_tiles(maths.gelu_tanh), for_tiles(maths.gelu_tanh_slope)
tanh, tanh_slope = for_tiles(maths.tanh), for_tiles(maths.tanh_slope)
row_hash, keeps = for_tiles(maths.row_hash), for_tiles(maths.keeps)

RUN = 8  # adjacent elements that a thread takes at once: 16 bytes of bfloat16


class Dropout(NamedTuple):
    keys: Integers
    site: int
    threshold: int
    scale: float


class Epilogue(NamedTuple):
    activation: int
    saved: Activations
    slope_at: Activations
    residual: Activations
    dropout: Dropout


_NO_DROPOUT = (*ABSENT, 0, 0, 1.0)


def dropout_arguments(dropout: protocol.Dropout | None) -> tuple[Any, ...]:
    return _NO_DROPOUT if dropout is None else (*dropout.keys.matrix, *dropout[1:])


def epilogue_arguments(epilogue: protocol.Epilogue) -> tuple[Any, ...]:
    activation, saved, slope_at, dropout, residual = epilogue
    return activation, *matrix(saved), *matrix(slope_at), *matrix(residual), *dropout_arguments(dropout)


def dropout_factors(dropout: Dropout, tokens: Any, head: Any, features: Tile) -> Any:
    """0 for what is dropped, and the scale for what is kept."""
    rows = row_hash(read(dropout.keys, 0, tokens), dropout.site, head)
    return where(keeps(rows, features, dropout.threshold), dropout.scale, 0.0)


@branching
def finish(z: Any, rows: Any, columns: Any, epilogue: Epilogue, out: Activations) -> None:
    activation = epilogue.activation
    if epilogue.saved.present:
        write(epilogue.saved, rows, columns, z, RUN)
    if epilogue.slope_at.present:
        at = read(epilogue.slope_at, rows, columns, RUN)
        if activation == RELU:
            z = z * relu_slope(at)
        elif activation == GELU:
            z = z * gelu_slope(at)
        elif activation == GELU_TANH:
            z = z * gelu_tanh_slope(at)
        elif activation == TANH:
            z = z * tanh_slope(at)
    elif activation == RELU:
        z = relu(z)
    elif activation == GELU:
        z = gelu(z)
    elif activation == GELU_TANH:
        z = gelu_tanh(z)
    elif activation == TANH:
        z = tanh(z)
    if epilogue.dropout.keys.present:
        z = z * dropout_factors(epilogue.dropout, rows, 0, columns)
    if epilogue.residual.present:
        z = z + read(epilogue.residual, rows, columns, RUN)
    write(out, rows, columns, z, RUN)


def own_run(width: Any) -> tuple[Any, Any]:
    """The row and the columns of this thread, when the grid has one for each run of a matrix."""
    index, runs = block()[0] * BLOCK + thread(), (as_tile(width) + (RUN - 1)) // RUN
    return index // runs, across(index % runs * RUN, RUN)


def grid_of_runs(rows: int, width: int) -> tuple[int, int, int]:
    return ceil_div(rows * ceil_div(width, RUN), BLOCK), 1, 1


def elementwise_kernel(variant: Variant) -> Kernel:
    def kernel(x: Activations, out: Activations, epilogue: Epilogue) -> None:
        row, columns = own_run(x.columns)
        finish(read(x, row, columns, RUN), row, columns, epilogue, out)

    return Kernel(kernel)


def elementwise(gpu: Gpu, x: DeviceArray, out: DeviceArray, epilogue: protocol.Epilogue) -> None:
    rows, width = x.shape
    kernel = elementwise_kernel, width % RUN == 0
    gpu.launch(kernel, grid_of_runs(rows, width), *x.matrix, *out.matrix, *epilogue_arguments(epilogue))
