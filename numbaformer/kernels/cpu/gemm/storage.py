"""A weight's storage types: how each is packed, which GEMM reads it, and how its rows are read back.

A matrix that is only run, or is frozen under LoRA, has one packed form and nothing else. In training the
float32 values are the weight, and the packed form is made again after each update.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from numbaformer.forks import free_in_child
from numbaformer.kernels.cpu.gemm import int4, int8
from numbaformer.kernels.cpu.gemm.b_operand import PANELS, B
from numbaformer.kernels.cpu.gemm.int4_panels import LEVELS, count_words, int4_weight, pack_int4
from numbaformer.kernels.cpu.gemm.int8_panels import pack_int8
from numbaformer.kernels.cpu.gemm.linear import Gemm
from numbaformer.kernels.cpu.gemm.panels import Packed, pack_halves, pack_panels
from numbaformer.kernels.cpu.gemm.standardised import feature_statistics, stored_statistics
from numbaformer.kernels.cpu.runtime.graph import outside_capture
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.runtime.memory import aligned, aligned_zeros
from numbaformer.kernels.cpu.simd.blocks import ONE
from numbaformer.kernels.cpu.simd.int8 import OFFSET, QUADS
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_bits
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.protocol import INT8_GROUP, WIDENED, Buffer, Epilogue, Weight

_PACKING = threading.Lock()  # two threads must not pack different versions into the same panels
free_in_child(_PACKING)
_PART = 1 << 18  # weights, which stay in the cache from their conversion to their packing


class Storage(NamedTuple):
    name: str
    bits: int
    pack: Callable[[Buffer, Packed | None], Packed]  # it may reuse an outdated one's memory
    gemm: Callable[[Buffer, Packed, Buffer | None, Buffer, Epilogue], None]

    def packed(self, weight: Weight) -> Packed:
        version, found = weight.packed.get(self.name, (None, None))
        if version != weight.version:
            with _PACKING, outside_capture():
                version, found = weight.packed.get(self.name, (None, None))
                if version != (latest := weight.version):  # read first, since the values may change meanwhile
                    values = values_of(weight)
                    is_whole = not self._may_standardise(weight)
                    found = self.pack(values, found) if is_whole else self.pack_in_parts(weight, values)
                    weight.packed[self.name] = latest, found
        return cast(Packed, found)

    def _may_standardise(self, weight: Weight) -> bool:
        return self.bits == 8 and weight.is_table and weight.is_matrix

    def pack_in_parts(self, weight: Weight, values: NDArray[Any]) -> Packed:
        """From any type of float, with no float32 copy of the whole."""
        (outputs, inputs), kind = values.shape, values.dtype if self is _WIDENED else np.float32
        sample = self.pack(np.zeros((1, inputs), kind), None)
        (_, words, nr), step = sample.panels.shape, ceil_div(_PART, inputs * NR) * NR
        size = ceil_div(outputs, nr) * nr
        panels = aligned_zeros(size * words).reshape(-1, words, nr)
        scales = None if sample.scales is None else aligned_zeros(size)
        statistics = feature_statistics(values) if self._may_standardise(weight) else None
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            part = Packed(panels[first // nr : rows.stop // nr], None if scales is None else scales[rows])
            own = np.require(values[rows], kind, ["C", "A"])
            self.pack(own if statistics is None else (own - statistics[0]) / statistics[1], part)
        if statistics is not None and scales is not None:
            scales = aligned(np.append(scales, statistics))
        return Packed(panels, scales)

    def linear(self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
        own = STORAGES["int8"] if self.bits == 4 and weight.is_table else self.reading(weight)
        own.gemm(x, own.packed(weight), None if bias is None else bias.data, out, epilogue)

    def linear_input_gradient(self, dy: Buffer, weight: Weight, dx: Buffer, epilogue: Epilogue) -> None:
        """For float32 and bfloat16."""
        own = self.reading(weight)
        values = own.packed(weight) if weight.data is None else weight.data
        Gemm(self.bits == 16, widens=own is _WIDENED).linear_input_gradient(dy, values, dx, epilogue)

    def transposed(self, weight: Weight) -> B:
        """A weight that exists only packed, as `[inputs, outputs]`. For float32."""
        own = self.reading(weight)
        panels = own.packed(weight).panels
        return B(panels, weight.shape[0], PANELS, panels.shape[1], 32 // own.bits)

    def reading(self, weight: Weight) -> "Storage":
        """The form in which this precision's GEMM reads a weight."""
        return _WIDENED if self.bits == 32 and weight.storage == WIDENED else self

    def for_values(self, weight: Weight, values: NDArray[Any]) -> "Storage":
        """The form in which to keep a weight that is being loaded."""
        is_narrow = self.bits == 32 and values.dtype.name == "bfloat16" and values.shape[-1] % 2 == 0
        return _WIDENED if is_narrow and (weight.is_matrix or weight.is_table) else self.of(weight)

    def of(self, weight: Weight) -> "Storage":
        """The vocabulary's rows lose too much in int4. Those that no GEMM reads are looked up as rows."""
        if self.bits > 8 or not weight.is_table:
            return self
        return _INT8_ROWS if not weight.is_matrix else self if self.bits == 8 else STORAGES["int8"]

    def adopt(self, weight: Weight, panels: NDArray[np.int32], scales: NDArray[np.float32]) -> bool:
        """Take quantised panels, which another processor may have cut to another width, if they fit."""
        outputs, inputs = weight.shape
        groups = ceil_div(inputs, INT8_GROUP)
        words = count_words(groups) if self.bits == 4 else groups * QUADS
        their_nr = max((1, *panels.shape[2:]))
        count = ceil_div(outputs, their_nr)
        size = count * their_nr
        shapes = [(size,), (size + 2 * inputs,)] if self._may_standardise(weight) else [(size,)]
        if self.bits > 8 or panels.shape != (count, words, their_nr) or scales.shape not in shapes:
            return False
        nr = 1 if self is _INT8_ROWS else NR
        if their_nr != nr:
            padding = 0, -outputs % nr
            rows = panels.transpose(0, 2, 1).reshape(-1, words)[:outputs]
            panels = np.pad(rows, (padding, (0, 0))).reshape(-1, nr, words).transpose(0, 2, 1)
            scales = np.append(np.pad(scales[:outputs], padding), scales[size:])
        weight.packed[self.name] = weight.version, Packed(aligned(panels), aligned(scales))
        return True

    def gather(self, table: Weight, ids: Buffer, out: Buffer) -> None:
        """These rows of a packed weight, as float32."""
        packed, (rows, width) = self.packed(table), out.shape
        panels, scales = packed
        sizes = rows, width, *panels.shape[1:], self.bits, rows_per_task(8 * width)
        job = GatherJob(panels, scales, stored_statistics(packed), LEVELS, ids, out, *sizes)
        _gather(job, ceil_div(rows, job.task_rows))


_INT8_ROWS = Storage("int8 rows", 8, partial(pack_int8, 1), int8.linear)
# A checkpoint's own bfloat16, which the float32 GEMM widens as it reads: the same sums from half the bytes.
_WIDENED = Storage(WIDENED, 16, pack_halves, Gemm(bfloat16=False, widens=True).linear)
STORAGES = {
    "float32": Storage("float32", 32, partial(pack_panels, False), Gemm(bfloat16=False).linear),
    "bfloat16": Storage("bfloat16", 16, partial(pack_panels, True), Gemm(bfloat16=True).linear),
    "int8": Storage("int8", 8, partial(pack_int8, NR), int8.linear),
    "int4": Storage("int4", 4, pack_int4, int4.linear),
    _INT8_ROWS.name: _INT8_ROWS,
    WIDENED: _WIDENED,
}


def values_of(weight: Weight) -> Buffer:
    """As float32, for a kernel that cannot read a packed form."""
    return weight.numpy() if (data := weight.data) is None else data


def unpack(weight: Weight) -> NDArray[Any]:
    values = np.empty(weight.shape, np.float32)
    with outside_capture():
        STORAGES[weight.storage].gather(weight, np.arange(len(values), dtype=np.int32), values)
    THREADS.synchronise()
    return values


class GatherJob(NamedTuple):
    panels: Integers  # [outputs / nr, words, nr]
    scales: Floats
    statistics: Floats  # of a standardised table
    levels: Floats  # of int4
    ids: Integers
    out: Floats
    rows: int
    width: int
    words: int
    nr: int
    bits: int
    task_rows: int


@Kernel
def _gather(job: GatherJob, task: int, scratch: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        index, out, nr = job.ids[row], job.out + row * job.width, job.nr
        words = job.panels + (index // nr * job.words * nr + index % nr)
        scale = job.scales[index] if job.scales else ONE
        if job.bits == 4:
            for p in range(job.width):
                out[p] = int4_weight(job.levels, words, p) * scale
        elif job.bits == 8:
            for p in range(job.width):
                out[p] = np.float32((words[(p >> 2) * nr] >> 8 * (p & 3) & 0xFF) - OFFSET) * scale
        else:
            for p in range(job.width):  # bfloat16 is the upper half of a float32
                as_bits(out)[p] = words[(p * job.bits >> 5) * nr] >> (p * job.bits & 31) << (32 - job.bits)
        if job.statistics:
            for p in range(job.width):
                out[p] = out[p] * job.statistics[job.width + p] + job.statistics[p]
