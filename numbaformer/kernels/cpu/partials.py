"""Adding up the parts of a long sum, which separate tasks found, in a fixed order."""

from typing import NamedTuple

from numbaformer.kernels.cpu.launch import GRAIN, Kernel, pieces
from numbaformer.kernels.cpu.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.target import COLUMNS
from numbaformer.kernels.cpu.tile import ROW
from numbaformer.kernels.protocol import Buffer


class LayersJob(NamedTuple):
    layers: Floats  # [height, pitch]
    addend: Floats
    out: Floats
    height: int
    pitch: int
    size: int
    task_size: int


@Kernel
def _add(job: LayersJob, task: int, scratch: Floats) -> None:
    for i in range(task * job.task_size, min((task + 1) * job.task_size, job.size), COLUMNS):
        sums = load_part(job.layers + i, ROW, job.size - i)
        if job.addend:
            sums += load_part(job.addend + i, ROW, job.size - i)
        for layer in range(1, job.height):
            sums += load_part(job.layers + (layer * job.pitch + i), ROW, job.size - i)
        store_part(job.out + i, sums, job.size - i)


def add_layers(layers: Buffer, addend: Buffer | None, out: Buffer) -> None:
    """out = addend + layers[0] + layers[1] + ..., of which a row may be longer than `out`."""
    height, pitch = layers.shape
    task_size = pieces(GRAIN, height * COLUMNS) * COLUMNS
    _add(LayersJob(layers, addend, out, height, pitch, out.size, task_size), pieces(out.size, task_size))
