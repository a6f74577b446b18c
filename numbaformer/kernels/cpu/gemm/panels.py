"""A weight's transpose, cut into the panels of B that GEMM reads."""

import threading
from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.packing import Words, pack_down
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.bfloat16 import as_pairs, per_word
from numbaformer.kernels.cpu.simd.blocks import ONE, copy_transposed
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats
from numbaformer.kernels.cpu.simd.target import LANES, NR
from numbaformer.kernels.protocol import Buffer

_CHUNK = 64  # inputs that are transposed at a time, within L1
_TASK_INPUTS = 4 * _CHUNK
_OWN = threading.local()


class Packed(NamedTuple):
    panels: Buffer  # [outputs / NR, words, NR]
    scales: Buffer | None = None  # of each output, if the panels hold integers


class PanelsJob(NamedTuple):
    weight: Floats  # [outputs, inputs]
    panels: Floats  # [outputs / NR, words, NR]; the last is padded with zeros
    outputs: int
    inputs: int
    words: int
    parts: int  # tasks to a panel


@inline
def _pack(job: PanelsJob, task: int, panels: Words, scratch: Floats) -> None:
    (panel, part), inputs = divmod(task, job.parts), job.inputs
    outputs = min(NR, job.outputs - panel * NR)
    for start in range(part * _TASK_INPUTS, min(inputs, (part + 1) * _TASK_INPUTS), _CHUNK):
        source, k = job.weight + (panel * NR * inputs + start), min(_CHUNK, inputs - start)
        copy_transposed(source, inputs, outputs, k, ONE, scratch, NR, scratch + _CHUNK * NR)
        target = panels + (panel * job.words + start // per_word(panels)) * NR
        pack_down(target, NR, scratch, NR, k, outputs)


@Kernel
def _pack_floats(job: PanelsJob, task: int, scratch: Floats) -> None:
    _pack(job, task, job.panels, scratch)


@Kernel
def _pack_pairs(job: PanelsJob, task: int, scratch: Floats) -> None:
    _pack(job, task, as_pairs(job.panels), scratch)


def _spare(size: int) -> Buffer:
    """Not from the pool, where a long-lived activation would borrow this larger block once it is free."""
    if len(getattr(_OWN, "spare", ())) < size:
        _OWN.spare = aligned_zeros(size)
    return _OWN.spare[:size]


def pack_panels(bfloat16: bool, weight: Buffer, outdated: Packed | None, fleeting: bool = False) -> Packed:
    """For AMX, each is padded with zeros to whole registers in k.

    `fleeting` panels last only until this thread packs the next.
    """
    (outputs, inputs), multiple = weight.shape, amx.SIDE if bfloat16 and amx.is_granted() else 1
    count, parts = ceil_div(outputs, NR), ceil_div(inputs, _TASK_INPUTS)
    words = ceil_div(inputs, (1 + bfloat16) * multiple) * multiple
    allocate = _spare if fleeting and multiple == 1 else aligned_zeros
    panels = outdated.panels if outdated else allocate(count * words * NR).reshape(count, words, NR)
    job = PanelsJob(weight, panels, outputs, inputs, words, parts)
    (_pack_pairs if bfloat16 else _pack_floats)(job, count * parts, _CHUNK * NR + LANES * LANES)
    return Packed(panels)
