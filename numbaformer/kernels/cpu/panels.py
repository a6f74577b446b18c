"""A weight's transpose, cut into the panels that the multiply reads, and kept until the weight changes."""

from typing import NamedTuple

from numbaformer.kernels.cpu.bfloat16 import as_pairs, per_word
from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import Kernel, pieces
from numbaformer.kernels.cpu.moves import ONE, copy_transposed
from numbaformer.kernels.cpu.operands import Words, pack_down
from numbaformer.kernels.cpu.pointer import Floats
from numbaformer.kernels.cpu.target import COLUMNS, LANES
from numbaformer.kernels.protocol import Buffer, Weight

_STRIP = 64  # inputs that are transposed at a time, within L1
_TASK_INPUTS = 4 * _STRIP


class PanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Floats  # [outputs / COLUMNS, words, COLUMNS]; the last is padded with zeros
    outputs: int
    inputs: int
    words: int
    parts: int  # tasks to a panel

    @property
    def lasts(self) -> bool:
        return True


@inline
def _pack(job: PanelsJob, task: int, panels: Words, scratch: Floats) -> None:
    (panel, part), inputs = divmod(task, job.parts), job.inputs
    outputs = min(COLUMNS, job.outputs - panel * COLUMNS)
    for start in range(part * _TASK_INPUTS, min(inputs, (part + 1) * _TASK_INPUTS), _STRIP):
        source, depth = job.weight + (panel * COLUMNS * inputs + start), min(_STRIP, inputs - start)
        copy_transposed(source, inputs, outputs, depth, ONE, scratch, COLUMNS, scratch + _STRIP * COLUMNS)
        target = panels + (panel * job.words + start // per_word(panels)) * COLUMNS
        pack_down(target, COLUMNS, scratch, COLUMNS, depth, outputs)


@Kernel
def _pack_floats(job: PanelsJob, task: int, scratch: Floats) -> None:
    _pack(job, task, job.panels, scratch)


@Kernel
def _pack_pairs(job: PanelsJob, task: int, scratch: Floats) -> None:
    _pack(job, task, as_pairs(job.panels), scratch)


def panels_of(weight: Weight, paired: bool, multiple: int = 1) -> Buffer:
    """Each is padded with zeros to a `multiple` of words in depth."""
    form = "cpu panels of pairs" if paired else "cpu panels"
    version, panels = weight.forms.get(form, (None, None))
    if version != weight.version:
        outputs, inputs = weight.data.shape
        count, words, parts = (
            pieces(outputs, COLUMNS),
            pieces(inputs, (1 + paired) * multiple) * multiple,
            pieces(inputs, _TASK_INPUTS),
        )
        if panels is None or panels.shape != (count, words, COLUMNS):
            panels = aligned_zeros(count * words * COLUMNS).reshape(count, words, COLUMNS)
        job = PanelsJob(weight.data, panels, outputs, inputs, words, parts)
        (_pack_pairs if paired else _pack_floats)(job, count * parts, _STRIP * COLUMNS + LANES * LANES)
        weight.forms[form] = weight.version, panels
    return panels
