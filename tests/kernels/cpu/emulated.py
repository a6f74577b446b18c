"""Runs a module with AVX-512 BF16 emulated: `python -m tests.kernels.cpu.emulated MODULE ARGUMENT...`.

It lets a processor without the instructions test the bfloat16 kernels, other than AMX's. The arithmetic is
the instructions' own, except that denormals are kept. The speed means nothing.
"""

import os
import runpy
import sys
from tempfile import TemporaryDirectory
from typing import Any

from llvmlite import ir


def _convert(builder: Any, halves: Any, high: Any, low: Any) -> Any:
    """vcvtne2ps2bf16: round both vectors to nearest, ties to even."""
    lanes, parts = low.type.count, []
    words = ir.VectorType(ir.IntType(32), lanes)
    for floats in (low, high):
        bits = builder.bitcast(floats, words)
        nudge = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
        rounded = builder.lshr(builder.add(bits, nudge), words(16))
        rounded = builder.select(builder.fcmp_unordered("uno", floats, floats), words(0x7FC0), rounded)
        parts.append(builder.trunc(rounded, ir.VectorType(ir.IntType(16), lanes)))
    both = builder.shuffle_vector(*parts, ir.VectorType(ir.IntType(32), 2 * lanes)(list(range(2 * lanes))))
    return builder.bitcast(both, halves)


def _dot(emitter: Any, sums: Any, *operands: Any) -> Any:
    """vdpbf16ps: a multiply-add for each lane's upper halves, and then one for its lower halves."""
    builder, floats = emitter.builder, sums.type
    words = ir.VectorType(ir.IntType(32), floats.count)
    for widen, by in ((builder.and_, -1 << 16), (builder.shl, 16)):
        factors = (
            builder.bitcast(widen(builder.bitcast(pairs, words), words(by)), floats) for pairs in operands
        )
        sums = emitter.call(f"llvm.fmuladd.v{floats.count}f32", floats, *factors, sums)
    return sums


def emulate() -> None:
    from numbaformer.kernels import cpu
    from numbaformer.kernels.cpu.runtime.background import COMPILERS
    from numbaformer.kernels.cpu.simd import primitive, target

    real = primitive.Emitter.call

    def call(emitter: Any, name: str, result: Any, *arguments: Any) -> Any:
        if "cvtne2ps2bf16" in name:
            return _convert(emitter.builder, result, *arguments)
        return _dot(emitter, *arguments) if "dpbf16ps" in name else real(emitter, name, result, *arguments)

    primitive.Emitter.call = call
    COMPILERS.start = lambda _: None  # another process would compile the real instructions
    cpu.HAS_BFLOAT16 = target.HAS_BFLOAT16 = True


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # the cache's key does not know of the emulation
        emulate()
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
