"""x · Wᵀ for the few rows of a decoding step, which would leave most multiprocessors without a square.

A warp takes one output, and its lanes share out the sum.
"""

from typing import Any

import numpy as np

from numbaformer.kernels.cuda.epilogue import RUN, Epilogue, finish
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.simd.pointer import read, shared, shared_bytes, write_if
from numbaformer.kernels.cuda.simd.threads import WARPS, barrier, block, lane, lane_sums, thread, warp
from numbaformer.kernels.cuda.simd.tile import across, as_tile, down, row_sums, zeros

ROWS = 4  # that share each weight, unless there is only one
_RUNS = 3  # of the weight, that a lane has in flight


def own_depths(first: Any) -> Any:
    """This lane's runs. The warp's lie side by side, so that its reads are coalesced."""
    offsets = np.arange(_RUNS * RUN)[None]
    return as_tile(offsets // RUN * 32 * RUN + offsets % RUN) + (lane() * RUN + first)


def gemv_kernel(variant: Variant, count: int) -> Kernel:
    def kernel(
        x: Activations, weight: Activations, bias: Floats, out: Activations, epilogue: Epilogue
    ) -> None:
        column, row, sums = block()[0] * WARPS, block()[1] * count, zeros(count, 1)
        shift = read(bias, 0, column + warp())
        for first in range(0, x.columns, _RUNS * 32 * RUN):
            depths = own_depths(first)
            weights = read(weight, column + warp(), depths, RUN)
            sums += row_sums(read(x, down(row, count), depths, RUN) * weights)

        # Through shared memory, so that one thread finishes and writes each row's adjacent columns.
        results = shared(0, "float32", count, WARPS)
        write_if(lane() == 0, results, down(0, count), warp(), lane_sums(sums) + shift)
        barrier()
        if thread() < count:
            z = read(results, thread(), across(0, WARPS), RUN)
            finish(z, row + thread(), across(column, WARPS), epilogue, out)

    return Kernel(kernel, shared_bytes=shared_bytes("float32", count, WARPS))


def gemv(gpu: Gpu, aligned: bool, rows: int, columns: int, arguments: tuple[Any, ...]) -> None:
    count = 1 if rows == 1 else ROWS
    grid = ceil_div(columns, WARPS), ceil_div(rows, count), 1
    gpu.launch((gemv_kernel, aligned, count), grid, *arguments)
