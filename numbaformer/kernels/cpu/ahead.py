"""The kernels that take longest to compile, by the pass that launches them, so that they can start early."""

from typing import Any

from numbaformer.kernels.cpu import candidates
from numbaformer.kernels.cpu.attention import backward, decode, forward
from numbaformer.kernels.cpu.gemm import blocked, gemv, int4, int8
from numbaformer.kernels.cpu.runtime.launch import Kernel, expect
from numbaformer.kernels.protocol import Pass

_GEMM: dict[str, Kernel[Any]] = {
    "float32": blocked.gemm_float32,
    "bfloat16": blocked.gemm_bfloat16,
    "int8": int8.gemm_int8,
    "int4": int4.gemm_int4,
}
_GEMV: dict[str, Kernel[Any]] = {
    "float32": gemv.gemv_float32,
    "bfloat16": gemv.gemv_bfloat16,
    "int8": int8.gemv_int8,
    "int4": int4.gemv_int4,
}


def compile_ahead(precision: str, *passes: Pass) -> None:
    largest: dict[Pass, list[Kernel[Any]]] = {
        "forward": [_GEMM[precision], forward._attend],
        "backward": [backward._attend_backward],
        "decode": [_GEMV[precision], decode._attend_once, candidates._select],
    }
    expect([kernel for each in passes for kernel in largest[each]])
