"""Looking up tokens and positions, and adding their gradients back to the table."""

from typing import NamedTuple

from numbaformer.kernels.cpu.epilogue import DropoutJob, drop, dropout_job, hash_rows
from numbaformer.kernels.cpu.gemm.storage import STORAGES, Storage, values_of
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_bits, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, full
from numbaformer.kernels.protocol import LOSSLESS, Buffer, Dropout, Indices, Weight


class EmbedJob(NamedTuple):
    table: Floats
    ids: Integers  # absent if the table is the tokens' own rows
    scale: float
    position_table: Floats
    positions: Integers
    dropout: DropoutJob
    out: Floats
    rows: int
    width: int
    task_rows: int


@Kernel
def _look_up(job: EmbedJob, task: int, scratch: Floats) -> None:
    first, width, hashes = task * job.task_rows, job.width, as_bits(scratch)
    rows = min(job.task_rows, job.rows - first)
    hash_rows(job.dropout, first, rows, 0, hashes)
    for row in range(first, first + rows):
        source = job.table + (job.ids[row] if job.ids else row) * width
        for i in range(0, width, NR):
            values = load_part(source + i, ROW, width - i) * job.scale
            if job.position_table:
                values += load_part(job.position_table + (job.positions[row] * width + i), ROW, width - i)
            if job.dropout.keys:
                values = drop(job.dropout, values, hashes[row - first], i)
            store_part(job.out + (row * width + i), values, width - i)


def embed(
    storage: Storage,
    table: Weight,
    ids: Buffer,
    scale: float,
    position_table: Weight | None,
    positions: Buffer,
    dropout: Dropout | None,
    out: Buffer,
) -> None:
    rows, width = out.shape
    task_rows, places = rows_per_task(width), None if position_table is None else values_of(position_table)
    if (values := table.data) is None:
        own = STORAGES[table.storage] if table.storage in LOSSLESS else storage.of(table)
        own.gather(table, ids, values := empty(out.shape))
        ids = None
    job = EmbedJob(values, ids, scale, places, positions, dropout_job(dropout), out, rows, width, task_rows)
    _look_up(job, ceil_div(rows, task_rows), task_rows)


class EmbedBackwardJob(NamedTuple):
    dy: Floats
    ids: Integers
    order: Integers
    scale: float
    gradient: Floats
    rows: int
    width: int
    task_rows: int


@Kernel
def _add_back(job: EmbedBackwardJob, task: int, scratch: Floats) -> None:
    """In sorted order equal ids form a run, which belongs to the task in whose range it starts."""
    width, ids, order = job.width, job.ids, job.order
    for start in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        token, stop = ids[order[start]], start + 1
        if start > 0 and ids[order[start - 1]] == token:
            continue
        while stop < job.rows and ids[order[stop]] == token:
            stop += 1
        for i in range(0, width, NR):
            sums, target = full(0.0, ROW), job.gradient + (token * width + i)
            for j in range(start, stop):
                sums += load_part(job.dy + (order[j] * width + i), ROW, width - i)
            store_part(target, load_part(target, ROW, width - i) + sums * job.scale, width - i)


def embed_backward(dy: Buffer, indices: Indices, scale: float, table: Weight) -> None:
    if table.grad is not None:
        rows, width = dy.shape
        task_rows = rows_per_task(width)
        job = EmbedBackwardJob(dy, indices.values, indices.order, scale, table.grad, rows, width, task_rows)
        _add_back(job, ceil_div(rows, task_rows))
