"""The CPU's kernels and memory, gathered behind the back-end protocol. Buffers are NumPy arrays."""

import copy
import math
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels.cpu import (
    adamw,
    ahead,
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
)
from numbaformer.kernels.cpu.attention import dispatch
from numbaformer.kernels.cpu.attention.backward import attention_backward
from numbaformer.kernels.cpu.attention.int16_cache import Int16Slots
from numbaformer.kernels.cpu.gemm import amx_int8, int8_wide, linear, peak, storage
from numbaformer.kernels.cpu.runtime import graph, inter_op, memory
from numbaformer.kernels.cpu.runtime.launch import THREADS
from numbaformer.kernels.cpu.simd import amx
from numbaformer.kernels.cpu.simd.target import HAS_INT8_DOT, HAS_INT8_PAIRS
from numbaformer.kernels.protocol import (
    INT8_GROUP,
    INT8_WIDE_GROUP,
    Buffer,
    Pass,
    Weight,
)


class CpuBackend:
    device = "cpu"
    has_quick_int8 = HAS_INT8_DOT or HAS_INT8_PAIRS
    widest_group = INT8_GROUP  # of activations that share a scale in int8
    listeners = THREADS.listeners
    asynchronous = THREADS.asynchronous
    capture = staticmethod(graph.capture)
    lasting_graphs = graph.LastingGraphs
    for_each_batch = staticmethod(inter_op.for_each_batch)

    def __init__(self, precision: str) -> None:
        """Activations are float32 in every precision. In bfloat16 the products round their operands, and in
        int8 and int4 those of `linear` do.
        """
        self.precision, self._gemm = precision, linear.Gemm(bfloat16=precision == "bfloat16")
        self._storage = storage.STORAGES[precision]
        self.linear, self.embed = self._storage.linear, partial(embedding.embed, self._storage)
        trained = storage.STORAGES["bfloat16" if self._gemm.bfloat16 else "float32"]
        self.linear_input_gradient = trained.linear_input_gradient
        self.linear_weight_gradient = self._gemm.linear_weight_gradient
        self.cross_entropy = partial(cross_entropy.cross_entropy, self._gemm, trained)

    @cached_property
    def for_encoders(self) -> "CpuBackend":
        """The same, but with a dot product or AMX, `linear` gives more int8 activations one scale."""
        if self.precision != "int8" or not HAS_INT8_DOT:
            return self
        backend = copy.copy(self)
        gemm = amx_int8.linear if amx.is_granted() else int8_wide.linear
        backend.linear = self._storage._replace(gemm=gemm).linear
        backend.widest_group = INT8_WIDE_GROUP
        return backend

    @property
    def profiler(self) -> "CpuBackend":
        return self

    def peak(self) -> float:
        return peak.measure_peak(self._gemm)

    empty = staticmethod(memory.empty)
    zeros = staticmethod(memory.aligned_zeros)

    def upload(self, array: NDArray[np.floating[Any]]) -> Buffer:
        self.write(buffer := memory.empty(array.shape), array)
        return buffer

    def stage(self, array: NDArray[np.int32] | NDArray[np.float32]) -> Buffer:
        graph.cancel_capture()
        return np.array(array, order="C")  # not from the pool, whose blocks may have kernels waiting on them

    def download(self, buffer: Buffer) -> NDArray[Any]:
        graph.cancel_capture()
        THREADS.synchronise()
        return np.array(buffer)

    def view(self, flat: Buffer, start: int, shape: tuple[int, ...]) -> Buffer:
        return flat[start : start + math.prod(shape)].reshape(shape)

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        graph.cancel_capture()
        THREADS.synchronise()
        buffer[...] = array

    def reshape(self, buffer: Buffer, shape: tuple[int, int]) -> Buffer:
        return buffer.reshape(shape)

    def pack(self, weight: Weight, values: NDArray[Any]) -> str | None:
        own = self._storage.for_values(weight, values)
        if not weight.is_matrix and own is self._storage:
            return None
        weight.packed[own.name] = weight.version, own.pack_in_parts(weight, values)
        return own.name

    def adopt(self, weight: Weight, panels: NDArray[np.int32], scales: NDArray[np.float32]) -> str | None:
        own = self._storage.of(weight)
        return own.name if len(weight.shape) == 2 and own.adopt(weight, panels, scales) else None

    def spare_memory(self) -> int:
        return 0

    def set_threads(self, count: int) -> None:
        THREADS.resize(count)

    def compile_ahead(self, *passes: Pass) -> None:
        ahead.compile_ahead(self.precision, *passes)

    trim = staticmethod(memory.trim)
    reduce_rows = staticmethod(arithmetic.reduce_rows)
    add_column_sums = staticmethod(arithmetic.add_column_sums)
    arithmetic = staticmethod(arithmetic.arithmetic)
    softmax_loss = staticmethod(cross_entropy.softmax_loss)
    elementwise = staticmethod(epilogue.elementwise)
    layer_norm_backward = staticmethod(layer_norm.layer_norm_backward)
    layer_norm = staticmethod(layer_norm.layer_norm)
    swiglu_backward = staticmethod(swiglu.swiglu_backward)
    swiglu = staticmethod(swiglu.swiglu)
    rotate = staticmethod(rotary.rotate)
    unpack = staticmethod(storage.unpack)
    embed_backward = staticmethod(embedding.embed_backward)
    attention_backward = staticmethod(attention_backward)
    recur = staticmethod(recurrence.recur)
    recur_backward = staticmethod(recurrence.recur_backward)
    best_candidates = staticmethod(candidates.best_candidates)
    mean_rows = staticmethod(rows.mean_rows)
    mean_rows_backward = staticmethod(rows.mean_rows_backward)
    copy_rows = staticmethod(rows.copy_rows)
    adamw = staticmethod(adamw.adamw)
    attention = dispatch.attention
    int16_cache = Int16Slots()
