"""Each row's likeliest columns, with a block to a row of logits."""

import math
from typing import Any

from numbaformer.kernels.cuda.cross_entropy import STEP, softmax_terms
from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.runtime.jit import branching
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Integers, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, write_if
from numbaformer.kernels.cuda.simd.threads import (
    BLOCK,
    SCRATCH_BYTES,
    block,
    block_maximum,
    block_minimum,
    lane,
    over_lanes,
    thread,
    warp,
)
from numbaformer.kernels.cuda.simd.tile import across, fold, full, maximum, minimum, row_maxima, scalar, where


def lowest_where(condition: Any, columns: Any, otherwise: Any) -> Any:
    return fold(where(condition, columns, otherwise), minimum)


@branching
def best_after(logits: Activations, row: Any, start: Any, step: Any, last: Any, last_id: Any) -> Any:
    """Of the runs that lie `step` apart from `start`: the best logit below the last one, and its column."""
    classes = logits.columns
    best, best_id = full(-math.inf, 1, 1), full(classes, 1, 1)
    for first in range(start, classes, step):
        columns = across(first, RUN)
        values = maximum(read(logits, row, columns, RUN), -math.inf)  # NaN ranks last
        left = (columns < classes) & ((values < last) | ((values == last) & (columns > last_id)))
        here = row_maxima(where(left, values, -math.inf))
        here_id = lowest_where(left & (values == here), columns, classes)
        best_id = where((here > best) | (best_id == classes), here_id, best_id)
        best = maximum(best, here)
    return best, best_id


def best_of_warp(best: Any, best_id: Any, none: Any) -> tuple[Any, Any]:
    highest = over_lanes(best, maximum)
    return highest, over_lanes(where(best == highest, best_id, none), minimum)


def best_candidates_kernel(variant: Variant) -> Kernel:
    def kernel(logits: Activations, ids: Integers, log_probs: Floats) -> None:
        """Each round takes the best that any thread holds, whose warp then finds that thread's next best."""
        row, classes = block()[0], logits.columns
        top, log_total, _ = softmax_terms(logits, row, classes)
        best, best_id = best_after(logits, row, thread() * RUN, STEP, full(math.inf, 1, 1), full(-1, 1, 1))
        for rank in range(ids.columns):
            last = block_maximum(best)
            last_id = block_minimum(where(best == last, best_id, classes))
            write_if(thread() == 0, ids, row, rank, last_id)
            write_if(thread() == 0, log_probs, row, rank, last - top - log_total)
            owner = scalar(last_id // RUN % BLOCK)
            if owner // 32 == warp():
                start, taken = owner * RUN + lane() * STEP, best_id == last_id
                found, found_id = best_after(logits, row, start, 32 * STEP, last, last_id)
                found, found_id = best_of_warp(found, found_id, classes)
                best, best_id = where(taken, found, best), where(taken, found_id, best_id)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def best_candidates(gpu: Gpu, logits: DeviceArray, ids: DeviceArray, log_probs: DeviceArray) -> None:
    rows, classes = logits.shape
    kernel = best_candidates_kernel, classes % RUN == 0
    gpu.launch(kernel, (rows, 1, 1), *logits.matrix, *ids.matrix, *log_probs.matrix)
