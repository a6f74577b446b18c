"""int4 operands: eight weights to a 32-bit lane, which a table turns into int8's quads."""

from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.simd.int8 import BYTES, OFFSET, WORDS, widened, x86
from numbaformer.kernels.cpu.simd.primitive import INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.target import HAS_INT8_DOT, HAS_INT8_PAIRS, LANES, NEON, TUNING
from numbaformer.kernels.cpu.simd.tile import rows_of
from numbaformer.kernels.protocol import INT4_LEVELS

_TABLE = [level + OFFSET for level in INT4_LEVELS]
# With no dot product, the instruction that adds a lane's two 16-bit sums can multiply them too.
_FACTORS_ARE_PAIRS = HAS_INT8_PAIRS and not HAS_INT8_DOT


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
def group_factors(emitter: Emitter, words: Value) -> Any:
    """Each lane's highest byte, signed, as `times_factors` takes it: a float, or twice in 16 bits."""
    builder, columns, rows = emitter.builder, words.type.columns, rows_of(emitter, words, words.type)
    if not _FACTORS_ARE_PAIRS:
        shift = emitter.splat(INT32(24), columns)
        return emitter.pack([builder.sitofp(builder.ashr(row, shift), emitter.result.vector) for row in rows])
    kind, uppers = ir.VectorType(ir.IntType(16), 2 * columns), [lane | 1 for lane in range(2 * columns)]
    halves = (builder.bitcast(row, kind) for row in rows)
    pairs = (builder.ashr(emitter.shuffle(row, row, uppers), kind([8] * 2 * columns)) for row in halves)
    return emitter.pack([builder.bitcast(row, emitter.result.vector) for row in pairs])


def _weighted_total(emitter: Emitter, strands: Any, factors: Any) -> Any:
    kind = ir.VectorType(ir.IntType(16), 2 * LANES)
    halves = (emitter.builder.bitcast(each, kind) for each in (strands, factors))
    return emitter.call(x86("pmadd.wd", "pmaddw.d"), WORDS, *halves)


@primitive(lambda sums, _: sums.of(types.float32))
def times_factors(emitter: Emitter, sums: Value, factors: Value) -> Any:
    """Each lane's whole sum times its factor, which a float holds exactly."""
    builder, shape = emitter.builder, emitter.result
    if not _FACTORS_ARE_PAIRS:
        totals = rows_of(emitter, Value(shape, widened(emitter, sums)), shape)
        return emitter.pack(list(map(builder.fmul, totals, rows_of(emitter, factors, shape))))
    rows = []
    for row, own in zip(rows_of(emitter, sums, shape), rows_of(emitter, factors, shape), strict=True):
        registers = zip(emitter.split(row, LANES), emitter.split(own, LANES), strict=True)
        totals = [_weighted_total(emitter, *each) for each in registers]
        rows.append(builder.sitofp(emitter.join(totals), shape.vector))
    return emitter.pack(rows)
