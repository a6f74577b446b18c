"""A weight's storage types: how each is packed, which GEMM reads it, and how its rows are read back.

A model that is only run holds one packed form of each matrix and nothing else. In training the float32 values
are the weight, and the packed form is made again after each update.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from numbaformer.kernels.cpu.gemm import int8
from numbaformer.kernels.cpu.gemm.int8_panels import pack_int8
from numbaformer.kernels.cpu.gemm.linear import Gemm
from numbaformer.kernels.cpu.gemm.panels import Packed, pack_panels
from numbaformer.kernels.cpu.runtime.graph import outside_capture
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div, rows_per_task
from numbaformer.kernels.cpu.simd.int8 import OFFSET
from numbaformer.kernels.cpu.simd.pointer import Floats, Integers, as_bits
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.protocol import Buffer, Epilogue, Weight

_PACKING = threading.Lock()  # two threads must not pack different versions into the same panels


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
                    found = self.pack(values_of(weight), found)
                    weight.packed[self.name] = latest, found
        return cast(Packed, found)

    def linear(self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue) -> None:
        self.gemm(x, self.packed(weight), None if bias is None else bias.data, out, epilogue)

    def gather(self, table: Weight, ids: Buffer, out: Buffer) -> None:
        """These rows of a packed weight, as float32."""
        (panels, scales), (rows, width) = self.packed(table), out.shape
        job = GatherJob(
            panels, scales, ids, out, rows, width, panels.shape[1], self.bits, rows_per_task(8 * width)
        )
        _gather(job, ceil_div(rows, job.task_rows))


STORAGES = {
    "float32": Storage("float32", 32, partial(pack_panels, False), Gemm(bfloat16=False).linear),
    "bfloat16": Storage("bfloat16", 16, partial(pack_panels, True), Gemm(bfloat16=True).linear),
    "int8": Storage("int8", 8, pack_int8, int8.linear),
}


def values_of(weight: Weight) -> Buffer:
    """As float32, for a kernel that cannot read a packed form."""
    return weight.numpy() if (data := weight.data) is None else data


def unpack(weight: Weight) -> NDArray[Any]:
    """The values of a weight that is stored as float32 panels."""
    panels, (outputs, k) = weight.packed["float32"][1].panels, weight.shape
    return np.array(panels.transpose(0, 2, 1), order="C").reshape(-1, k)[:outputs]


class GatherJob(NamedTuple):
    panels: Floats  # [outputs / NR, words, NR]
    scales: Floats
    ids: Integers
    out: Floats
    rows: int
    width: int
    words: int
    bits: int
    task_rows: int


@Kernel
def _gather(job: GatherJob, task: int, scratch: Floats) -> None:
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        index, out = job.ids[row], job.out + row * job.width
        words = as_bits(job.panels + (index // NR * job.words * NR + index % NR))
        for p in range(job.width):
            bits = words[(p * job.bits >> 5) * NR] >> (p * job.bits & 31)
            if job.scales:
                out[p] = ((bits & 0xFF) - OFFSET) * job.scales[index]
            else:
                as_bits(out)[p] = bits << (32 - job.bits)  # bfloat16 is the upper half of a float32
