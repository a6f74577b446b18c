"""A weight's transpose, cut into the panels that the multiply reads, and kept until the weight changes."""

from typing import NamedTuple

from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.launch import Kernel, pieces
from numbaformer.kernels.cpu.moves import ONE, clear, copy_transposed
from numbaformer.kernels.cpu.pointer import Floats, load, store
from numbaformer.kernels.cpu.target import COLUMNS, LANES
from numbaformer.kernels.cpu.tile import ROW
from numbaformer.kernels.protocol import Buffer, Weight

_FORM = "cpu panels"


class PanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Floats  # [outputs / COLUMNS, inputs, COLUMNS]; the last is padded with zeros
    outputs: int
    inputs: int


@Kernel
def _pack(job: PanelsJob, task: int, scratch: Floats) -> None:
    inputs, spare = job.inputs, scratch + LANES * COLUMNS
    outputs = min(COLUMNS, job.outputs - task * COLUMNS)
    weight, panel = job.weight + task * COLUMNS * inputs, job.panels + task * COLUMNS * inputs
    whole = inputs // LANES * LANES
    copy_transposed(weight, inputs, outputs, whole, ONE, panel, COLUMNS, spare)
    if whole < inputs:
        clear(scratch, COLUMNS, inputs - whole, COLUMNS)
        copy_transposed(weight + whole, inputs, outputs, inputs - whole, ONE, scratch, COLUMNS, spare)
        for k in range(inputs - whole):
            store(panel + (whole + k) * COLUMNS, load(scratch + k * COLUMNS, ROW))


def panels_of(weight: Weight) -> Buffer:
    version, panels = weight.forms.get(_FORM, (None, None))
    if version != weight.version:
        outputs, inputs = weight.data.shape
        shape = pieces(outputs, COLUMNS), inputs, COLUMNS
        if panels is None or panels.shape != shape:
            panels = aligned_zeros(shape[0] * inputs * COLUMNS).reshape(shape)
        _pack(PanelsJob(weight.data, panels, outputs, inputs), shape[0], 2 * LANES * COLUMNS)
        weight.forms[_FORM] = weight.version, panels
    return panels
