"""SwiGLU, forward and backward: one half of a row's features gates the other."""

from typing import Any

from numbaformer.kernels import maths
from numbaformer.kernels.cuda.epilogue import RUN, grid_of_runs, own_run
from numbaformer.kernels.cuda.runtime.jit import for_tiles
from numbaformer.kernels.cuda.runtime.launch import Activations, Gpu, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, write

silu, silu_slope = for_tiles(maths.silu), for_tiles(maths.silu_slope)


def swiglu_kernel(variant: Variant) -> Kernel:
    def kernel(gates: Activations, values: Activations, out: Activations) -> None:
        row, columns = own_run(out.columns)
        write(out, row, columns, silu(read(gates, row, columns, RUN)) * read(values, row, columns, RUN), RUN)

    return Kernel(kernel)


def swiglu_backward_kernel(variant: Variant) -> Kernel:
    def kernel(
        dy: Activations, gates: Activations, values: Activations, dgates: Activations, dvalues: Activations
    ) -> None:
        row, columns = own_run(dy.columns)
        gradient, gate = read(dy, row, columns, RUN), read(gates, row, columns, RUN)
        write(dgates, row, columns, gradient * read(values, row, columns, RUN) * silu_slope(gate), RUN)
        write(dvalues, row, columns, gradient * silu(gate), RUN)

    return Kernel(kernel)


def _halves(x: DeviceArray) -> tuple[Any, ...]:
    width = x.shape[1] // 2
    return *x.columns(0, width), *x.columns(width, width)


def swiglu(gpu: Gpu, x: DeviceArray, out: DeviceArray) -> None:
    gpu.launch((swiglu_kernel, out.shape[1] % RUN == 0), grid_of_runs(*out.shape), *_halves(x), *out.matrix)


def swiglu_backward(gpu: Gpu, dy: DeviceArray, x: DeviceArray, dx: DeviceArray) -> None:
    kernel = swiglu_backward_kernel, dy.shape[1] % RUN == 0
    gpu.launch(kernel, grid_of_runs(*dy.shape), *dy.matrix, *_halves(x), *_halves(dx))
