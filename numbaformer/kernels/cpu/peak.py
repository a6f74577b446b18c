"""The most arithmetic that the threads can do: the multiply's tile, with nothing to load or store."""

import time
from typing import NamedTuple

from numbaformer.kernels.cpu import amx
from numbaformer.kernels.cpu.bfloat16 import accumulate, as_pairs
from numbaformer.kernels.cpu.buffers import aligned_zeros
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import TEAM, Kernel
from numbaformer.kernels.cpu.linear import Products
from numbaformer.kernels.cpu.operands import Words
from numbaformer.kernels.cpu.pointer import Floats, load, store
from numbaformer.kernels.cpu.steps import BLOCK
from numbaformer.kernels.cpu.target import COLUMNS, ROWS
from numbaformer.kernels.cpu.tile import ROW

_STEPS = 1 << 16  # a task of under a millisecond


class SpinJob(NamedTuple):
    values: Floats  # [ROWS, COLUMNS]


@inline
def _spin(job: SpinJob, operands: Words, scratch: Floats) -> None:
    row, sums = load(operands, ROW), load(job.values, BLOCK, COLUMNS)
    for _ in range(_STEPS):
        sums = accumulate(row, row, sums)
    store(scratch, sums, COLUMNS)


@Kernel
def _spin_floats(job: SpinJob, task: int, scratch: Floats) -> None:
    _spin(job, job.values, scratch)


@Kernel
def _spin_pairs(job: SpinJob, task: int, scratch: Floats) -> None:
    _spin(job, as_pairs(job.values), scratch)


@Kernel
def _spin_amx_pairs(job: SpinJob, task: int, scratch: Floats) -> None:
    pairs = as_pairs(job.values)
    amx.claim()
    amx.fill(4, job.values, 0)
    amx.fill(5, job.values, 0)
    for _ in range(_STEPS // 4):
        amx.add_product(0, 4, 5, pairs)
        amx.add_product(1, 4, 5, pairs)
        amx.add_product(2, 4, 5, pairs)
        amx.add_product(3, 4, 5, pairs)
    amx.spill(3, scratch, amx.SIDE)
    amx.release()


def measure_peak(products: Products) -> float:
    """Floating-point operations a second, in the best of several bursts."""
    job, tasks, best = SpinJob(aligned_zeros(ROWS * COLUMNS)), 16 * TEAM.size, float("inf")
    job.values.fill(0.7)
    spin, words = _spin_pairs if products.paired else _spin_floats, ROWS * COLUMNS
    if products.in_amx:
        spin, words = _spin_amx_pairs, amx.SIDE**3
    for _ in range(12):
        start = time.perf_counter()
        spin(job, tasks, ROWS * COLUMNS)
        best = min(best, time.perf_counter() - start)
    return 2 * (1 + products.paired) * words * _STEPS * tasks / best
