"""The second half of a long sum. Blocks leave partial sums, and this adds them up in a fixed order,
so that a gradient has the same bits in every run, which atomic additions would not give."""

from typing import Any

from numbaformer.kernels.cuda.runtime.jit import branching
from numbaformer.kernels.cuda.runtime.launch import Floats, Gpu, Kernel, Variant, ceil_div
from numbaformer.kernels.cuda.runtime.memory import ABSENT, DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, shared, shared_bytes, write
from numbaformer.kernels.cuda.simd.threads import BLOCK, WARPS, barrier, block, lane, thread, warp
from numbaformer.kernels.cuda.simd.tile import across, column_sums, down, scalar, zeros

COLUMNS = 128  # to a block: 4 for each lane, while the warps share out the rows
AT_ONCE = 8  # rows that a warp has in flight
_FEW = 32  # rows. So few would leave most warps idle, so a thread then sums whole columns by itself
SHARED_BYTES = shared_bytes("float32", WARPS, COLUMNS)


@branching
def add_over_warps(total: Floats, row: Any, columns: Any, sums: Any) -> None:
    """total[row, columns] += every warp's `sums`."""
    by_warp, own = shared(0, "float32", WARPS, COLUMNS), across(lane() * 4, 4)
    write(by_warp, warp(), own, sums, 4)
    barrier()
    if warp() == 0:
        write(
            total,
            row,
            columns,
            read(total, row, columns, 4) + column_sums(read(by_warp, down(0, WARPS), own, 4)),
            4,
        )
    barrier()


@branching
def add_up(parts: Floats, total: Floats, first: Any) -> None:
    columns, sums = across(first + lane() * 4, 4), zeros(1, 4)
    for row in range(warp() * AT_ONCE, parts.rows, WARPS * AT_ONCE):
        sums += column_sums(read(parts, down(row, AT_ONCE), columns, 4))
    add_over_warps(total, 0, columns, sums)


def add_partials_kernel(variant: Variant, few: bool) -> Kernel:
    def kernel(parts: Floats, total: Floats, bias_parts: Floats, bias_total: Floats, bias_block: int) -> None:
        index = block()[0]
        if index >= bias_block:
            parts, total, index = bias_parts, bias_total, scalar(index - bias_block)
        if few:
            columns = across((index * BLOCK + thread()) * 4, 4)
            sums = read(total, 0, columns, 4)
            for row in range(0, parts.rows, AT_ONCE):
                sums += column_sums(read(parts, down(row, AT_ONCE), columns, 4))
            write(total, 0, columns, sums, 4)
        else:
            add_up(parts, total, index * COLUMNS)

    return Kernel(kernel, shared_bytes=SHARED_BYTES)


def add_partials(
    gpu: Gpu,
    parts: DeviceArray,
    total: DeviceArray | None,
    bias_parts: DeviceArray,
    bias_total: DeviceArray | None,
) -> None:
    """Add the rows of `[parts, size]` to a weight's gradient, and likewise for its bias."""
    size, bias_size = parts.shape[1], bias_parts.shape[1]
    few = parts.shape[0] <= _FEW
    each = 4 * BLOCK if few else COLUMNS
    first = 0 if total is None else ceil_div(size, each)
    second = 0 if bias_total is None else ceil_div(bias_size, each)
    gpu.launch(
        (add_partials_kernel, (size | bias_size) % 8 == 0, few),
        (first + second, 1, 1),
        *parts.matrix,
        *(ABSENT if total is None else (total.address, 1, size, size)),
        *bias_parts.matrix,
        *(ABSENT if bias_total is None else bias_total.matrix),
        first,
    )
