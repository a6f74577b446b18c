"""RoPE, or rotary positions: rotating pairs of a head's features by angles that grow with the position."""

from numbaformer.kernels.cuda.epilogue import RUN, grid_of_runs, own_run
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Integers, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, write
from numbaformer.kernels.cuda.simd.tile import where
from numbaformer.kernels.protocol import Weight


def rotate_kernel(variant: Variant) -> Kernel:
    def kernel(
        x: Activations, table: Floats, positions: Integers, turned: int, direction: float, out: Activations
    ) -> None:
        row, columns = own_run(x.columns)
        half, position = table.columns // 2, read(positions, 0, row)
        angle, is_first = columns % half, columns % table.columns < half
        own = read(x, row, columns, RUN)
        partner = read(x, row, where(is_first, columns + half, columns - half), RUN)
        cosines, sines = read(table, position, angle, RUN), read(table, position, angle + half, RUN)
        rotated = own * cosines + partner * sines * where(is_first, -direction, direction)
        write(out, row, columns, where(columns < turned, rotated, own), RUN)

    return Kernel(kernel)


def rotate(
    gpu: Gpu,
    x: DeviceArray,
    table: Weight,
    positions: DeviceArray,
    heads: int,
    direction: float,
    out: DeviceArray,
) -> None:
    (rows, width), head_size = x.shape, table.data.shape[1]
    gpu.launch(
        (rotate_kernel, (width | head_size // 2) % RUN == 0),
        grid_of_runs(rows, width),
        *(*x.matrix, *table.data.matrix, *positions.matrix, heads * head_size, direction, *out.matrix),
    )
