"""The back-end protocol, put together from the kernels' files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from numbaformer.kernels.cuda import (
    adamw,
    arithmetic,
    candidates,
    cross_entropy,
    embedding,
    epilogue,
    layer_norm,
    recurrence,
    rotary,
    rows,
    swiglu,
    twins,
)
from numbaformer.kernels.cuda.attention.backward import attention_backward
from numbaformer.kernels.cuda.attention.decode import attend_once
from numbaformer.kernels.cuda.attention.forward import attention
from numbaformer.kernels.cuda.gemm import linear
from numbaformer.kernels.cuda.runtime import graph
from numbaformer.kernels.cuda.runtime.launch import Gpu
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, Weights
from numbaformer.kernels.protocol import INT8_GROUP, Attention, Weight, with_keys_gathered


class CudaBackend(Gpu):
    device = "cuda"
    has_quick_int8 = False
    widest_group = INT8_GROUP
    profiler = None
    int16_cache = None
    asynchronous = staticmethod(nullcontext)  # as every launch is

    @property
    def for_encoders(self) -> "CudaBackend":
        return self

    def capture(self) -> AbstractContextManager[graph.Graph]:
        return graph.capture(self.memory)

    def for_each_batch(self, work: Callable[[Any], None], batches: Sequence[Any]) -> None:
        for batch in batches:
            work(batch)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> DeviceArray:
        if dtype is None:
            return self.memory.empty(shape, self.dtype)
        return self.memory.empty(shape, "int32" if np.dtype(dtype).kind == "i" else "float32")

    def upload(self, array: NDArray[np.floating[Any]]) -> DeviceArray:
        target = self.empty(array.shape)
        self.memory.write(target, array)
        return target

    def stage(self, array: NDArray[np.int32] | NDArray[np.float32]) -> DeviceArray:
        return self.memory.stage(array)

    def download(self, buffer: DeviceArray) -> NDArray[Any]:
        return self.memory.download(buffer)

    def zeros(self, size: int) -> DeviceArray:
        base = Weights(self.memory, size)
        return DeviceArray(base.address, (size,), "float32", base)

    def view(self, flat: DeviceArray, start: int, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray(flat.address + 4 * start, shape, "float32", flat.base)

    def write(self, buffer: DeviceArray, array: NDArray[np.float32]) -> None:
        self.memory.write(buffer, array)

    def reshape(self, buffer: DeviceArray, shape: tuple[int, int]) -> DeviceArray:
        return DeviceArray(buffer.address, shape, buffer.dtype, buffer)

    def pack(self, weight: Weight, values: NDArray[Any]) -> str | None:
        if self.dtype != "bfloat16" or not (weight.is_matrix or weight.is_table):
            return None
        twins.pack(self, weight, values)
        return self.dtype

    def adopt(self, weight: Weight, panels: NDArray[np.int32], scales: NDArray[np.float32]) -> None:
        """No precision here is quantised."""

    def unpack(self, weight: Weight) -> NDArray[np.float32]:
        return self.download(weight.packed[weight.storage][1])

    def trim(self) -> None:
        """The pool lets its idle blocks go when the card is full."""

    def spare_memory(self) -> int:
        with self.memory.lock:
            return self.driver.free_memory() + self.memory.pool.idle

    def set_threads(self, count: int) -> None:
        """One host thread feeds the GPU."""

    def compile_ahead(self, *passes: str) -> None:
        """Each kernel is compiled at its first launch."""

    linear_input_gradient = linear.linear_input_gradient
    linear_weight_gradient = linear.linear_weight_gradient
    linear = linear.linear
    reduce_rows = arithmetic.reduce_rows
    add_column_sums = arithmetic.add_column_sums
    arithmetic = arithmetic.arithmetic
    softmax_loss = cross_entropy.softmax_loss
    elementwise = epilogue.elementwise
    layer_norm_backward = layer_norm.layer_norm_backward
    layer_norm = layer_norm.layer_norm
    swiglu_backward = swiglu.swiglu_backward
    swiglu = swiglu.swiglu
    rotate = rotary.rotate
    embed_backward = embedding.embed_backward
    embed = embedding.embed
    attention_backward = attention_backward
    recur = recurrence.recur
    recur_backward = recurrence.recur_backward
    cross_entropy = cross_entropy.cross_entropy
    best_candidates = candidates.best_candidates
    mean_rows = rows.mean_rows
    mean_rows_backward = rows.mean_rows_backward
    copy_rows = rows.copy_rows
    adamw = adamw.adamw

    def attention(self, problem: Attention, out: DeviceArray, log_sum_exp: DeviceArray | None) -> None:
        if log_sum_exp is None:  # the kernel always writes it
            log_sum_exp = self.empty((out.shape[0], out.shape[1] // problem.head_size), "float32")
        if problem.query_spans.longest == 1 and problem.dropout is None:
            attend_once(self, problem, out, log_sum_exp)
        else:
            attention(self, with_keys_gathered(self, problem), out, log_sum_exp)
