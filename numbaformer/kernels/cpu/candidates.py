"""Each row's likeliest columns, found with a heap whose root is the worst of those kept so far."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, load_part, prefetch
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import TileType, any_lane, full, lane_maximum, lane_sum, maximum
from numbaformer.kernels.protocol import Buffer

_LAST: Any = np.float32(-math.inf)
_WIDTH = 4 * LANES  # so that four exponentials, each a long chain of steps, overlap
_SPAN = TileType(1, _WIDTH)


class CandidatesJob(NamedTuple):
    logits: Floats
    ids: Integers
    log_probs: Floats
    rows: int
    classes: int
    kept: int
    task_rows: int


@inline
def _rank(logits: Floats, column: int) -> float:
    """NaN ranks with -inf."""
    value: float = logits[column]
    return value if value > _LAST else _LAST


@inline
def _worse(logits: Floats, first: int, second: int) -> bool:
    left, right = _rank(logits, first), _rank(logits, second)
    return (left < right) | ((left == right) & (first > second))


@subroutine
def _sink(logits: Floats, heap: Integers, size: int, place: int, column: int) -> None:
    """Put `column` at `place`, or as far below it as keeps every parent worse than its children."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _worse(logits, heap[child + 1], heap[child]):
            child += 1
        if not _worse(logits, heap[child], column):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = column


@inline
def _peak_and_floor(logits: Floats, classes: int, kept: int) -> tuple[float, float]:
    """The highest logit, and a value that `kept` logits exceed or else -inf, from each lane's highest."""
    maxima = full(-math.inf, _SPAN)
    for i in range(0, classes, _WIDTH):
        maxima = maximum(load_part(logits + i, _SPAN, classes - i, -math.inf), maxima)
    peak = floor = lane_maximum(maxima)
    for _ in range(min(kept, _WIDTH)):
        floor = lane_maximum(maths.where(maxima < floor, maxima, -math.inf))
    return peak, floor


@inline
def _log_total(logits: Floats, classes: int, peak: float) -> float:
    """Of the softmax, relative to the peak. The next row is fetched meanwhile."""
    running_sum = full(0.0, _SPAN)
    for i in range(0, classes, _WIDTH):
        running_sum += maths.exp2(
            (load_part(logits + i, _SPAN, classes - i, -math.inf) - peak) * maths.LOG2_E
        )
        prefetch(logits + (classes + i), _SPAN)
    return math.log(lane_sum(running_sum))


@Kernel
def _select(job: CandidatesJob, task: int, scratch: Floats) -> None:
    classes, kept = job.classes, job.kept
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        logits, heap = job.logits + row * classes, job.ids + row * kept
        for column in range(kept - 1, -1, -1):
            _sink(logits, heap, kept, column, column)
        peak, floor = _peak_and_floor(logits, classes, kept)
        bar = max(floor, _rank(logits, heap[0]))
        for i in range(0, classes, _WIDTH):
            if any_lane(load_part(logits + i, _SPAN, classes - i, -math.inf) > bar):
                for column in range(max(i, kept), min(i + _WIDTH, classes)):
                    if logits[column] > bar:
                        _sink(logits, heap, kept, 0, column)
                        bar = max(floor, _rank(logits, heap[0]))
        for size in range(kept - 1, -1, -1):
            worst = heap[0]
            _sink(logits, heap, size, 0, heap[size])
            heap[size] = worst
        log_total = _log_total(logits, classes, peak)
        for i in range(kept):
            job.log_probs[row * kept + i] = logits[heap[i]] - peak - log_total


def best_candidates(logits: Buffer, ids: Buffer, log_probs: Buffer) -> None:
    (rows, classes), kept = logits.shape, ids.shape[1]
    if kept:
        task_rows = rows_per_task(classes // 4)
        _select(
            CandidatesJob(logits, ids, log_probs, rows, classes, kept, task_rows), ceil_div(rows, task_rows)
        )
