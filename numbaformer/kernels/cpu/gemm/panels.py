"""A weight's transpose, cut into the panels of B that GEMM reads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def _panels(outputs: int, words: int, outdated: Packed | None) -> Buffer:
    count = ceil_div(outputs, NR)
    return outdated.panels if outdated else aligned_zeros(count * words * NR).reshape(count, words, NR)


def pack_panels(bfloat16: bool, weight: Buffer, outdated: Packed | None) -> Packed:
    """For AMX, each is padded with zeros to whole registers in k."""
    (outputs, inputs), multiple = weight.shape, amx.SIDE if bfloat16 and amx.is_granted() else 1
    words, parts = ceil_div(inputs, (1 + bfloat16) * multiple) * multiple, ceil_div(inputs, _TASK_INPUTS)
    job = PanelsJob(weight, panels := _panels(outputs, words, outdated), outputs, inputs, words, parts)
    (_pack_pairs if bfloat16 else _pack_floats)(job, len(panels) * parts, _CHUNK * NR + LANES * LANES)
    return Packed(panels)


def pack_halves(weight: NDArray[Any], outdated: Packed | None) -> Packed:
    """From an array of bfloat16, in which two neighbours already make a word."""
    words = weight.view(np.uint32)
    panels = _panels(len(words), words.shape[1], outdated)
    for panel, first in zip(panels.view(np.uint32), range(0, len(words), NR), strict=True):
        panel[:, : len(words) - first] = words[first : first + NR].T
    return Packed(panels)
