"""The weights' bfloat16 twins. AdamW keeps a twin up to date; any other write makes it stale.

A weight that is loaded only to be run has nothing but its twin.
"""

from typing import Any

from numpy.typing import NDArray

from numbaformer.kernels.cuda.epilogue import RUN, grid_of_runs, own_run
from numbaformer.kernels.cuda.runtime.launch import Floats, Gpu, Halves, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import Argument, DeviceArray, Weights, matrix
from numbaformer.kernels.cuda.simd.pointer import ITEM_SIZES, read, write
from numbaformer.kernels.protocol import Weight


def round_kernel(variant: Variant) -> Kernel:
    def kernel(values: Floats, twin: Halves) -> None:
        row, columns = own_run(values.columns)
        write(twin, row, columns, read(values, row, columns, RUN), RUN)

    return Kernel(kernel)


def _round(gpu: Gpu, source: int, target: int, rows: int, width: int) -> None:
    gpu.memory.cancel_capture()  # or every replay would round it again
    shape = rows, width, width
    gpu.launch((round_kernel, width % RUN == 0), grid_of_runs(rows, width), source, *shape, target, *shape)


def pack(gpu: Gpu, weight: Weight, values: NDArray[Any]) -> None:
    """Give a weight these values in the activations' type, in memory of their own."""
    base = Weights(gpu.memory, values.size, ITEM_SIZES[gpu.dtype])
    own = DeviceArray(base.address, values.shape, gpu.dtype, base)
    exact = own if gpu.dtype == "float32" else gpu.memory.empty(values.shape, "float32")
    gpu.memory.write(exact, values)
    if exact is not own:
        _round(gpu, exact.address, own.address, *values.shape)
    weight.packed.setdefault(gpu.dtype, (weight.version, own))  # another thread may be using an earlier one


def operand(gpu: Gpu, weight: Weight) -> Argument:
    """A weight as GEMM reads it."""
    if weight.data is None:
        if gpu.dtype not in weight.packed:  # it was loaded for another precision
            pack(gpu, weight, weight.numpy())
        return matrix(weight.packed[gpu.dtype][1])
    data: DeviceArray = weight.data
    if gpu.dtype != "bfloat16":
        return data.matrix
    base, (_, rows, width, _) = data.base, data.matrix
    if not isinstance(base, Weights):  # rows that an op has gathered get a twin from the pool
        version, twin = weight.packed.get("bfloat16", (None, data))
        if version != weight.version:
            twin = gpu.memory.empty(data.shape, "bfloat16")
            weight.packed["bfloat16"] = weight.version, twin
            _round(gpu, data.address, twin.address, rows, width)
        return twin.address, rows, width, width
    if base.stale:
        with gpu.memory.lock:
            base.twin = base.twin or Weights(gpu.memory, base.size, item_size=2)
        _round(gpu, base.address, base.twin.address, base.size // RUN, RUN)
        base.stale = False
    return twin_address(data), rows, width, width


def twin_address(data: DeviceArray) -> int:
    return int(data.base.twin.address + (data.address - data.base.address) // 2)
