"""An output projection whose features are standardised before it is rounded to int8.

Some language models keep a huge value in a few hidden features, which every token weighs almost alike. One
step of int8 is then larger than the differences between tokens, and the huge value multiplies the error. So
such a table is stored as (table - means) / spreads, with a mean and a spread for each feature:

    x · tableᵀ = (x ∘ spreads) · storedᵀ + x · means

The huge values shrink with their small spreads, and the last term, one number for each row of x, is exact.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels.cpu.gemm.panels import Packed
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.pointer import Floats, load_part, store_part
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.cpu.simd.tile import ROW, full, lane_sum
from numbaformer.kernels.protocol import Buffer

_SAMPLE = 1024  # rows, from which the statistics are taken. A smaller table is left as it is
_NARROW = 1 / 8  # of the median spread. With no feature so narrow, standardising gains nothing
_NARROWEST = 1 / 128  # which limits how far a token outside the sample can stand out


def feature_statistics(table: NDArray[Any]) -> NDArray[np.float32] | None:
    """`[2, inputs]`: the means and the spreads, if the table is worth standardising."""
    if len(table) < _SAMPLE:
        return None
    sample = table[:: len(table) // _SAMPLE].astype(np.float64, order="C")
    if not np.isfinite(sample).all():
        return None
    spreads = sample.std(0)
    usual = np.median(spreads)
    if spreads.min() >= _NARROW * usual:
        return None
    return np.array([sample.mean(0), np.maximum(spreads / usual, _NARROWEST)], np.float32)


def stored_statistics(weight: Packed) -> Buffer | None:
    """They follow the outputs' scales, so that files and pickles carry them along."""
    outputs = len(weight.panels) * weight.panels.shape[2]
    return None if weight.scales is None or len(weight.scales) == outputs else weight.scales[outputs:]


class InputsJob(NamedTuple):
    x: Floats
    statistics: Floats
    scaled: Floats
    offsets: Floats
    rows: int
    k: int
    task_rows: int


@Kernel
def _scale_inputs(job: InputsJob, task: int, scratch: Floats) -> None:
    means, spreads = job.statistics, job.statistics + job.k
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        sums = full(0.0, ROW)
        for i in range(0, job.k, NR):
            at, count = row * job.k + i, job.k - i
            x = load_part(job.x + at, ROW, count)
            sums += x * load_part(means + i, ROW, count)
            store_part(job.scaled + at, x * load_part(spreads + i, ROW, count), count)
        job.offsets[row] = lane_sum(sums)


def inputs_for(weight: Packed, x: Buffer) -> tuple[Buffer, Buffer | None]:
    """What the stored weight is to multiply, and what is then added to each row of the product."""
    statistics = stored_statistics(weight)
    if statistics is None:
        return x, None
    rows, k = x.shape
    job = InputsJob(x, statistics, empty(x.shape), empty((rows,)), rows, k, rows_per_task(k))
    _scale_inputs(job, ceil_div(rows, job.task_rows))
    return job.scaled, job.offsets
