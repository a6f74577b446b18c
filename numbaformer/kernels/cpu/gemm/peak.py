"""The most arithmetic that the threads can do: GEMM's microkernel, with nothing to load or store."""

import time
from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.linear import Gemm
from numbaformer.kernels.cpu.gemm.microkernel import TILE
from numbaformer.kernels.cpu.gemm.packing import Words
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.bfloat16 import accumulate, as_pairs
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats, load, store
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW

_STEPS = 1 << 16  # a task of under a millisecond


class SpinJob(NamedTuple):
    values: Floats  # [MR, NR]


@inline
def _spin(job: SpinJob, operands: Words, scratch: Floats) -> None:
    row, sums = load(operands, ROW), load(job.values, TILE, NR)
    for _ in range(_STEPS):
        sums = accumulate(row, row, sums)
    store(scratch, sums, NR)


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


def measure_peak(gemm: Gemm) -> float:
    """Floating-point operations a second, in the best of several bursts."""
    job, tasks, best = SpinJob(aligned_zeros(MR * NR)), 16 * THREADS.size, float("inf")
    job.values.fill(0.7)
    spin, words = _spin_pairs if gemm.bfloat16 else _spin_floats, MR * NR
    if gemm.in_amx:
        spin, words = _spin_amx_pairs, amx.SIDE**3
    for _ in range(12):
        start = time.perf_counter()
        spin(job, tasks, MR * NR)
        best = min(best, time.perf_counter() - start)
    return 2 * (1 + gemm.bfloat16) * words * _STEPS * tasks / best
