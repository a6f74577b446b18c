"""Averaging, spreading and copying whole rows."""

from typing import NamedTuple

from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner, matrix
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, full
from numbaformer.kernels.protocol import Buffer, Columns, Spans


class MeanJob(NamedTuple):
    tokens: Floats  # [tokens, width]
    means: Floats  # [sequences, width]
    spans: Integers
    width: int


@Kernel
def _average(job: MeanJob, task: int, scratch: Floats) -> None:
    first, length, width = job.spans[2 * task], job.spans[2 * task + 1], job.width
    for i in range(0, width, NR):
        sums = full(0.0, ROW)
        for row in range(first, first + length):
            sums += load_part(job.tokens + (row * width + i), ROW, width - i)
        store_part(job.means + (task * width + i), sums / max(1, length), width - i)


@Kernel
def _spread(job: MeanJob, task: int, scratch: Floats) -> None:
    first, length, width = job.spans[2 * task], job.spans[2 * task + 1], job.width
    for i in range(0, width, NR):
        share = load_part(job.means + (task * width + i), ROW, width - i) / max(1, length)
        for row in range(first, first + length):
            store_part(job.tokens + (row * width + i), share, width - i)


def mean_rows(x: Buffer, spans: Spans, out: Buffer) -> None:
    _average(MeanJob(x, out, spans.bounds, out.shape[1]), len(out))


def mean_rows_backward(dy: Buffer, spans: Spans, dx: Buffer) -> None:
    _spread(MeanJob(dx, dy, spans.bounds, dy.shape[1]), len(dy))


class CopyJob(NamedTuple):
    source: Matrix
    source_rows: Integers
    target: Matrix
    target_rows: Integers
    rows: int
    width: int
    task_rows: int


@Kernel
def _copy(job: CopyJob, task: int, scratch: Floats) -> None:
    width = job.width
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        source = job.source_rows[row] if job.source_rows else row
        target = job.target_rows[row] if job.target_rows else row
        for i in range(0, width, NR):
            values = load_part(corner(job.source, source, i), ROW, width - i if source >= 0 else 0)
            store_part(corner(job.target, target, i), values, width - i)


def copy_rows(
    source: Columns, source_rows: Buffer | None, target: Columns, target_rows: Buffer | None
) -> None:
    named = source_rows if source_rows is not None else target_rows
    rows = min(len(source.buffer), len(target.buffer)) if named is None else len(named)
    task_rows = rows_per_task(source.width)
    job = CopyJob(matrix(source), source_rows, matrix(target), target_rows, rows, source.width, task_rows)
    _copy(job, ceil_div(rows, task_rows))
