"""A relative position bias, spread out so that neighbouring queries find theirs side by side.

Entry `longest + query - key` of a head's row is the bias between those two positions.
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.storage import values_of
from numbaformer.kernels.cpu.runtime.launch import Kernel
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers
from numbaformer.kernels.protocol import Buffer, DistanceBias


class DistancesJob(NamedTuple):
    table: Floats  # [buckets, heads], or its gradient
    buckets: Integers
    by_distance: Floats  # [heads, 2 · longest]
    reach: int
    heads: int
    longest: int
    factor: float


@inline
def _entry(job: DistancesJob, head: int, place: int) -> int:
    bucket: int = job.buckets[job.reach + max(-job.reach, min(job.longest - place, job.reach))]
    return bucket * job.heads + head


@Kernel
def _spread(job: DistancesJob, task: int, scratch: Floats) -> None:
    for place in range(2 * job.longest):
        job.by_distance[2 * job.longest * task + place] = job.table[_entry(job, task, place)]


@Kernel
def _gather(job: DistancesJob, task: int, scratch: Floats) -> None:
    for place in range(2 * job.longest):
        job.table[_entry(job, task, place)] += job.by_distance[2 * job.longest * task + place] * job.factor


def _job(bias: DistanceBias, table: Buffer, by_distance: Buffer, factor: float) -> DistancesJob:
    heads, span = by_distance.shape
    return DistancesJob(table, bias.buckets, by_distance, len(bias.buckets) // 2, heads, span // 2, factor)


def spread(bias: DistanceBias, heads: int, longest: int) -> Buffer:
    by_distance = empty((heads, 2 * longest))
    _spread(_job(bias, values_of(bias.table), by_distance, 1.0), heads)
    return by_distance


def add_gradient(bias: DistanceBias, by_distance: Buffer, factor: float) -> None:
    _gather(_job(bias, bias.table.grad, by_distance, factor), len(by_distance))
