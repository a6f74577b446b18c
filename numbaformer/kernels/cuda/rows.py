"""Kernels that move or average whole rows."""

from typing import Any

from numbaformer.kernels.cuda.epilogue import RUN, grid_of_runs, own_run
from numbaformer.kernels.cuda.runtime.launch import Activations, Gpu, Integers, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write
from numbaformer.kernels.cuda.simd.tile import scalar, zeros
from numbaformer.kernels.protocol import Columns, Spans


def span(spans: Integers, index: Any) -> tuple[Any, Any]:
    """A sequence's first row and its length."""
    return scalar(read(spans, index, 0)), scalar(read(spans, index, 1))


def copy_rows_kernel(variant: Variant) -> Kernel:
    def kernel(
        source: Activations, source_rows: Integers, target: Activations, target_rows: Integers, count: int
    ) -> None:
        index, columns = own_run(target.columns)
        if index < count:
            origin = scalar(read(source_rows, 0, index)) if source_rows.present else index
            place = scalar(read(target_rows, 0, index)) if target_rows.present else index
            write(target, place, columns, read(source, origin, columns, RUN), RUN)

    return Kernel(kernel)


def mean_rows_kernel(variant: Variant) -> Kernel:
    def kernel(x: Activations, spans: Integers, out: Activations) -> None:
        sequence, columns = own_run(out.columns)
        first, length = span(spans, sequence)
        total = zeros(1, RUN)
        for row in range(first, first + length):
            total += read(x, row, columns, RUN)
        write(out, sequence, columns, total / max(length, 1), RUN)

    return Kernel(kernel)


def mean_rows_backward_kernel(variant: Variant) -> Kernel:
    def kernel(dy: Activations, spans: Integers, dx: Activations) -> None:
        sequence, columns = own_run(dy.columns)
        first, length = span(spans, sequence)
        share = read(dy, sequence, columns, RUN) / max(length, 1)
        for row in range(first, first + length):
            write(dx, row, columns, share, RUN)

    return Kernel(kernel)


def copy_rows(
    gpu: Gpu,
    source: Columns,
    source_rows: DeviceArray | None,
    target: Columns,
    target_rows: DeviceArray | None,
) -> None:
    count = (source_rows or target_rows or source.buffer).shape[0]
    edges = source.start | source.width | source.buffer.shape[1] | target.start | target.buffer.shape[1]
    gpu.launch(
        (copy_rows_kernel, edges % RUN == 0),
        grid_of_runs(count, source.width),
        *(*source.buffer.columns(source.start, source.width), *matrix(source_rows)),
        *(*target.buffer.columns(target.start, target.width), *matrix(target_rows), count),
    )


def mean_rows(gpu: Gpu, x: DeviceArray, spans: Spans, out: DeviceArray) -> None:
    kernel = mean_rows_kernel, x.shape[1] % RUN == 0
    gpu.launch(kernel, grid_of_runs(*out.shape), *x.matrix, *spans.bounds.matrix, *out.matrix)


def mean_rows_backward(gpu: Gpu, dy: DeviceArray, spans: Spans, dx: DeviceArray) -> None:
    kernel = mean_rows_backward_kernel, dy.shape[1] % RUN == 0
    gpu.launch(kernel, grid_of_runs(*dy.shape), *dy.matrix, *spans.bounds.matrix, *dx.matrix)
