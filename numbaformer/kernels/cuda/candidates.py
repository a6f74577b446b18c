"""Each row's likeliest columns, with a block to a row of logits."""

import math
from typing import Any

from numbaformer.kernels.cuda.cross_entropy import STEP, softmax_terms
from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.runtime.launch import Activations, Floats, Gpu, Integers, Kernel, Variant
from numbaformer.kernels.cuda.runtime.memory import DeviceArray
from numbaformer.kernels.cuda.simd.pointer import read, write_if
from numbaformer.kernels.cuda.simd.threads import SCRATCH_BYTES, block, block_maximum, block_minimum, thread
from numbaformer.kernels.cuda.simd.tile import across, fold, full, maximum, minimum, row_maxima, scalar, where


def lowest_where(condition: Any, columns: Any, otherwise: Any) -> Any:
    return fold(where(condition, columns, otherwise), minimum)


def best_candidates_kernel(variant: Variant) -> Kernel:
    def kernel(logits: Activations, ids: Integers, log_probs: Floats) -> None:
        """Each round takes the best that any thread holds, and that thread then finds its next best."""
        row, classes = block()[0], logits.columns
        top, log_total, _ = softmax_terms(logits, row, classes)
        last, last_id = full(math.inf, 1, 1), full(-1, 1, 1)
        best, best_id = last, last_id
        for rank in range(ids.columns):
            taken = best_id == last_id
            best, best_id = where(taken, -math.inf, best), where(taken, classes, best_id)
            for first in range(thread() * RUN, scalar(where(taken, classes, 0)), STEP):
                columns = across(first, RUN)
                values = maximum(read(logits, row, columns, RUN), -math.inf)  # NaN ranks last
                left = (columns < classes) & ((values < last) | ((values == last) & (columns > last_id)))
                here = row_maxima(where(left, values, -math.inf))
                here_id = lowest_where(left & (values == here), columns, classes)
                best_id = where((here > best) | (best_id == classes), here_id, best_id)
                best = maximum(best, here)
            last = block_maximum(best)
            last_id = block_minimum(where(best == last, best_id, classes))
            write_if(thread() == 0, ids, row, rank, last_id)
            write_if(thread() == 0, log_probs, row, rank, last - top - log_total)

    return Kernel(kernel, shared_bytes=SCRATCH_BYTES)


def best_candidates(gpu: Gpu, logits: DeviceArray, ids: DeviceArray, log_probs: DeviceArray) -> None:
    rows, classes = logits.shape
    kernel = best_candidates_kernel, classes % RUN == 0
    gpu.launch(kernel, (rows, 1, 1), *logits.matrix, *ids.matrix, *log_probs.matrix)
