"""int8 operands: four neighbours in depth to a 32-bit lane, and their dot product in 32-bit integers."""

from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.primitive import INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.target import HAS_INT8_DOT, HAS_INT8_PAIRS, LANES
from numbaformer.kernels.cpu.tile import TileType, rows_of

_WORDS, _HALVES, _BYTES = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (32, 16, 8))


@primitive(lambda row: TileType(1, row.columns // 4, types.int32))
def as_quads(emitter: Emitter, row: Value) -> Any:
    """The lowest byte of each lane's bits, four to a word."""
    builder, count = emitter.builder, row.type.columns
    bits = builder.bitcast(rows_of(emitter, row, row.type)[0], ir.VectorType(INT32, count))
    return emitter.pack(
        [builder.bitcast(builder.trunc(bits, ir.VectorType(ir.IntType(8), count)), emitter.result.vector)]
    )


@primitive(lambda row: row)
def partners(emitter: Emitter, row: Value) -> Any:
    """A row with each even lane and the next exchanged."""
    (vector,) = rows_of(emitter, row, row.type)
    return emitter.pack([emitter.shuffle(vector, vector, [lane ^ 1 for lane in range(row.type.columns)])])


@primitive(lambda tile: tile.of(types.float32))
def as_floats(emitter: Emitter, tile: Value) -> Any:
    rows = rows_of(emitter, tile, tile.type)
    return emitter.pack([emitter.builder.sitofp(row, emitter.result.vector) for row in rows])


def _dot(emitter: Emitter, signed: Any, unsigned: Any, sums: Any) -> Any:
    builder = emitter.builder
    if HAS_INT8_DOT:
        return emitter.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, sums, unsigned, signed)
    if HAS_INT8_PAIRS:  # sums of two products in 16 bits, which 128 · 255 cannot saturate, and then of four
        name = "llvm.x86.avx512.{}.512" if LANES == 16 else "llvm.x86.avx2.{}"
        by_bytes, by_halves = ("pmaddubs.w", "pmaddw.d") if LANES == 16 else ("pmadd.ub.sw", "pmadd.wd")
        pairs = emitter.call(
            name.format(by_bytes), _HALVES, *(builder.bitcast(each, _BYTES) for each in (unsigned, signed))
        )
        return builder.add(
            sums, emitter.call(name.format(by_halves), _WORDS, pairs, _HALVES([1] * 2 * LANES))
        )
    # Elsewhere the even bytes and then the odd ones widen to 16 bits.
    eight, wide = _HALVES([8] * 2 * LANES), ir.VectorType(INT32, 2 * LANES)
    left, right = builder.bitcast(signed, _HALVES), builder.bitcast(unsigned, _HALVES)
    for a, b in ((builder.shl(left, eight), builder.shl(right, eight)), (left, right)):
        products = builder.mul(
            builder.sext(builder.ashr(a, eight), wide), builder.sext(builder.lshr(b, eight), wide)
        )
        even, odd = (emitter.shuffle(products, products, list(range(i, 2 * LANES, 2))) for i in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


@primitive(lambda *operands: operands[2])
def accumulate_quads(emitter: Emitter, signed: Value, unsigned: Value, sums: Value) -> Any:
    """sums + the four products of each lane's signed and unsigned bytes.

    The first two signed bytes must not add up to more than ±128, and nor must the last two.
    """
    rows = zip(*(rows_of(emitter, each, emitter.result) for each in (signed, unsigned, sums)), strict=True)
    by_register = (zip(*(emitter.split(vector, LANES) for vector in row), strict=True) for row in rows)
    return emitter.pack([emitter.join([_dot(emitter, *each) for each in row]) for row in by_register])
