"""Looking rows up in a table, and adding their gradients back."""

from typing import Any

from numbaformer.kernels import protocol
from numbaformer.kernels.cuda.epilogue import (
    RUN,
    Dropout,
    dropout_arguments,
    dropout_factors,
    grid_of_runs,
    own_run,
)
from numbaformer.kernels.cuda.partials import AT_ONCE, COLUMNS, SHARED_BYTES, add_over_warps
from numbaformer.kernels.cuda.runtime.launch import (
    Activations,
    Floats,
    Gpu,
    Integers,
    Kernel,
    Variant,
    ceil_div,
)
from numbaformer.kernels.cuda.runtime.memory import ABSENT, DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write
from numbaformer.kernels.cuda.simd.threads import WARPS, block, lane, warp
from numbaformer.kernels.cuda.simd.tile import across, column_sums, down, scalar, where, zeros
from numbaformer.kernels.cuda.twins import operand
from numbaformer.kernels.protocol import Indices, Weight

_PLACES = 4  # of the sorted order, to a block


def embed_kernel(variant: Variant) -> Kernel:
    def kernel(
        table: Floats,
        twin: Activations,  # in place of the table
        ids: Integers,
        scale: float,
        position_table: Floats,
        positions: Integers,
        dropout: Dropout,
        out: Activations,
    ) -> None:
        row, columns = own_run(out.columns)
        token = read(ids, 0, row)
        x = (read(table, token, columns, RUN) + read(twin, token, columns, RUN)) * scale
        x += read(position_table, read(positions, 0, row), columns, RUN)
        if dropout.keys.present:
            x *= dropout_factors(dropout, row, 0, columns)
        write(out, row, columns, x, RUN)

    return Kernel(kernel)


def id_at(ids: Integers, order: Integers, places: Any) -> Any:
    """The id at these places of the sorted order, or -1 outside it."""
    return where(order.holds(0, places), read(ids, 0, read(order, 0, places)), -1)


def embed_backward_kernel(variant: Variant) -> Kernel:
    def kernel(dy: Activations, ids: Integers, order: Integers, scale: float, gradient: Floats) -> None:
        """Equal ids are adjacent in `order`. The block at the start of such a run sums all of it."""
        index, stripe, _ = block()
        columns = across(stripe * COLUMNS + lane() * 4, 4)
        for start in range(index * _PLACES, min(dy.rows, (index + 1) * _PLACES)):
            row = scalar(id_at(ids, order, start))
            if row != scalar(id_at(ids, order, start - 1)):
                sums, first = zeros(1, 4), start + warp() * AT_ONCE
                while scalar(id_at(ids, order, first)) == row:
                    places = down(first, AT_ONCE)
                    tokens = where(id_at(ids, order, places) == row, read(order, 0, places), -1)
                    sums += column_sums(read(dy, tokens, columns, 4))
                    first += WARPS * AT_ONCE
                add_over_warps(gradient, row, columns, sums * scale)

    return Kernel(kernel, shared_bytes=SHARED_BYTES)


def embed(
    gpu: Gpu,
    table: Weight,
    ids: DeviceArray,
    scale: float,
    position_table: Weight | None,
    positions: DeviceArray,
    dropout: protocol.Dropout | None,
    out: DeviceArray,
) -> None:
    rows, width = out.shape
    gpu.launch(
        (embed_kernel, width % RUN == 0),
        grid_of_runs(rows, width),
        *(*matrix(table.data), *(ABSENT if table.data else operand(gpu, table)), *ids.matrix, scale),
        *(ABSENT if position_table is None else position_table.data.matrix),
        *(*positions.matrix, *dropout_arguments(dropout), *out.matrix),
    )


def embed_backward(gpu: Gpu, dy: DeviceArray, indices: Indices, scale: float, table: Weight) -> None:
    rows, width = dy.shape
    grid = ceil_div(rows, _PLACES), ceil_div(width, COLUMNS), 1
    arguments = *dy.matrix, *indices.values.matrix, *matrix(indices.order), scale, *matrix(table.grad)
    gpu.launch((embed_backward_kernel, width % RUN == 0), grid, *arguments)
