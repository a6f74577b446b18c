"""Adding up partial sums, such as split-K's, in a fixed order."""

from typing import NamedTuple

from numbaformer.kernels.cpu.runtime.launch import GRAIN, Kernel, ceil_div
from numbaformer.kernels.cpu.simd.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW
from numbaformer.kernels.protocol import Buffer


class PartialsJob(NamedTuple):
    partials: Floats  # [height, pitch]
    addend: Floats
    out: Floats
    height: int
    pitch: int
    size: int
    task_size: int


@Kernel
def _add(job: PartialsJob, task: int, scratch: Floats) -> None:
    for i in range(task * job.task_size, min((task + 1) * job.task_size, job.size), NR):
        sums = load_part(job.partials + i, ROW, job.size - i)
        if job.addend:
            sums += load_part(job.addend + i, ROW, job.size - i)
        for part in range(1, job.height):
            sums += load_part(job.partials + (part * job.pitch + i), ROW, job.size - i)
        store_part(job.out + i, sums, job.size - i)


def add_partials(partials: Buffer, addend: Buffer | None, out: Buffer) -> None:
    """out = addend + partials[0] + partials[1] + ..., of which a row may be longer than `out`."""
    height, pitch = partials.shape
    task_size = ceil_div(GRAIN, height * NR) * NR
    _add(
        PartialsJob(partials, addend, out, height, pitch, out.size, task_size), ceil_div(out.size, task_size)
    )
