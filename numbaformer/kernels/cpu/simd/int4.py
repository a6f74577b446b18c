"""int4 operands: eight weights to a 32-bit lane, which a table turns into int8's quads."""

from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.simd.int8 import BYTES, OFFSET, WORDS, x86
from numbaformer.kernels.cpu.simd.primitive import INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.target import HAS_INT8_PAIRS, LANES, NEON, TUNING
from numbaformer.kernels.cpu.simd.tile import rows_of
from numbaformer.kernels.protocol import INT4_LEVELS

_TABLE = [level + OFFSET for level in INT4_LEVELS]


def _look_up(emitter: Emitter, words: Any) -> Any:
    builder, table = emitter.builder, BYTES(_TABLE * (LANES // 4))
    indices = builder.and_(builder.bitcast(words, BYTES), BYTES([15] * 4 * LANES))
    if HAS_INT8_PAIRS:
        return builder.bitcast(emitter.call(x86("pshuf.b", "pshuf.b"), BYTES, table, indices), WORDS)
    if TUNING is NEON:
        return builder.bitcast(emitter.call("llvm.aarch64.neon.tbl1.v16i8", BYTES, table, indices), WORDS)
    found = BYTES(None)
    for lane in map(INT32, range(4 * LANES)):  # LLVM knows this as a table look-up
        index = builder.zext(builder.extract_element(indices, lane), INT32)
        found = builder.insert_element(found, builder.extract_element(table, index), lane)
    return builder.bitcast(found, WORDS)


@primitive(lambda words: words)
def levels_of(emitter: Emitter, words: Value) -> Any:
    """The level that each byte's lower four bits stand for, plus OFFSET."""
    rows = (emitter.split(row, LANES) for row in rows_of(emitter, words, words.type))
    return emitter.pack([emitter.join([_look_up(emitter, each) for each in row]) for row in rows])


@primitive(lambda words: words.of(types.float32))
def highest_byte(emitter: Emitter, words: Value) -> Any:
    """Of each lane, as a signed number."""
    builder, shift = emitter.builder, ir.VectorType(INT32, words.type.columns)([24] * words.type.columns)
    rows = rows_of(emitter, words, words.type)
    return emitter.pack([builder.sitofp(builder.ashr(row, shift), emitter.result.vector) for row in rows])
