"""Activations in bfloat16, for the time between the forward pass and the backward one."""

from collections.abc import Callable
from typing import NamedTuple

from numbaformer.kernels.cpu.runtime.launch import GRAIN, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.bfloat16 import widened
from numbaformer.kernels.cpu.simd.int8 import bits_of
from numbaformer.kernels.cpu.simd.pointer import Floats, as_integers, load, load_part, store, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW
from numbaformer.kernels.protocol import Buffer

_HALF_STEP = 1 << 15  # added to a float's bits, so that cutting off the lower 16 rounds it


class HalvesJob(NamedTuple):
    values: Floats
    words: Floats  # each holds a value in its lower half, and the value `NR` places on in its upper half
    size: int
    restores: bool


@Kernel
def _convert(job: HalvesJob, task: int, scratch: Floats) -> None:
    for i in range(task * GRAIN, min((task + 1) * GRAIN, job.size), 2 * NR):
        values, words, count = job.values + i, job.words + i // 2, job.size - i
        if job.restores:
            store_part(values, widened(load(words, ROW), 0), count)
            store_part(values + NR, widened(load(words, ROW), 1), count - NR)
        else:
            lower = bits_of(load_part(values, ROW, count)) + _HALF_STEP
            upper = bits_of(load_part(values + NR, ROW, count - NR)) + _HALF_STEP
            store(as_integers(words), (lower >> 16) + (upper >> 16 << 16))


def halved(values: Buffer) -> Callable[[], Buffer]:
    """A function that gives the values back, rounded. It holds half as much memory."""
    shape, size = values.shape, values.size
    words, tasks = empty((ceil_div(size, 2 * NR) * NR,)), ceil_div(size, GRAIN)
    _convert(HalvesJob(values, words, size, False), tasks)

    def restore() -> Buffer:
        restored = empty(shape)
        _convert(HalvesJob(restored, words, size, True), tasks)
        return restored

    return restore
