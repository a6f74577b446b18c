"""int16 operands: a pair to each 32-bit lane, and their dot product."""

from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.simd.int8 import ROUNDER, WORDS, x86
from numbaformer.kernels.cpu.simd.primitive import FLOAT, INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.target import ARM_DOT, HAS_INT8_DOT, HAS_INT8_PAIRS, LANES
from numbaformer.kernels.cpu.simd.tile import TileType, rows_of

HAS_PAIR_DOT = HAS_INT8_PAIRS  # whether pairs multiply faster than float32
UNPACKED_STEP = 65536  # `unpacked` leaves each value in the upper half of an integer

_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


@primitive(lambda lower, _: lower.of(types.int32))
def paired(emitter: Emitter, lower: Value, upper: Value) -> Any:
    """Round two rows to the nearest integers, and put them in the lower and the upper half of each lane."""
    builder, columns, words = emitter.builder, lower.type.columns, emitter.result.vector
    rounder = emitter.splat(FLOAT(ROUNDER), columns)
    rounded = (builder.fadd(*rows_of(emitter, row, row.type), rounder) for row in (lower, upper))
    low, high = (builder.bitcast(row, words) for row in rounded)
    low = builder.and_(low, words([0xFFFF] * columns))
    return emitter.pack([builder.or_(low, builder.shl(high, words([16] * columns)))])


@primitive(lambda words: TileType(words.rows, 2 * words.columns))
def unpacked(emitter: Emitter, words: Value) -> Any:
    """Each row's lower halves and then its upper halves, as floats that are UNPACKED_STEP times too large."""
    builder, columns = emitter.builder, words.type.columns
    shift, mask = (emitter.splat(INT32(each), columns) for each in (16, -UNPACKED_STEP))
    rows = rows_of(emitter, words, words.type)
    halves = (emitter.join([builder.shl(row, shift), builder.and_(row, mask)]) for row in rows)
    return emitter.pack([builder.sitofp(row, emitter.result.vector) for row in halves])


def _dot(emitter: Emitter, left: Any, right: Any, sums: Any) -> Any:
    builder = emitter.builder
    if HAS_INT8_DOT and not ARM_DOT:
        return emitter.call(f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, sums, left, right)
    halves = [builder.bitcast(each, _HALVES) for each in (left, right)]
    if HAS_PAIR_DOT:
        total = builder.add(sums, emitter.call(x86("pmadd.wd", "pmaddw.d"), WORDS, *halves))
        return emitter.in_vector_register(total, ordered=True)  # or LLVM would multiply far ahead, and spill
    products = builder.mul(*(builder.sext(each, ir.VectorType(INT32, 2 * LANES)) for each in halves))
    even, odd = (emitter.shuffle(products, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


@primitive(lambda *operands: operands[2])
def accumulate_pairs(emitter: Emitter, left: Value, right: Value, sums: Value) -> Any:
    """sums + both products of each lane's pairs."""
    rows = zip(*(rows_of(emitter, each, emitter.result) for each in (left, right, sums)), strict=True)
    by_register = (zip(*(emitter.split(vector, LANES) for vector in row), strict=True) for row in rows)
    return emitter.pack([emitter.join([_dot(emitter, *each) for each in row]) for row in by_register])


@primitive(lambda sums: sums.of(types.float32))
def as_floats(emitter: Emitter, sums: Value) -> Any:
    rows = rows_of(emitter, sums, sums.type)
    return emitter.pack([emitter.builder.sitofp(row, emitter.result.vector) for row in rows])
