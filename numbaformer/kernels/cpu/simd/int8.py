"""int8 operands: four neighbours in k to a 32-bit lane, and their dot product.

With VNNI or Arm's dot product, a lane has one 32-bit sum. Elsewhere it has two of 16 bits, for its first pair
of bytes and for its second, which may wrap on the way so long as they end within range.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.primitive import INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.target import ARM_DOT, HAS_INT8_DOT, HAS_INT8_PAIRS, LANES
from numbaformer.kernels.cpu.simd.tile import TileType, fold_lanes, larger, rows_of
from numbaformer.kernels.protocol import INT8_GROUP

VALUES, QUADS = TileType(1, INT8_GROUP), INT8_GROUP // 4  # of a group
OFFSET = 128  # the instruction wants the weights unsigned, so the sums start by taking this back out
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
LEAST_STEP = 1e-16  # the squares of smaller values would underflow

WORDS, _HALVES, BYTES = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (32, 16, 8))


@primitive(lambda row: TileType(1, row.columns // 4, types.int32))
def as_quads(emitter: Emitter, row: Value) -> Any:
    """The lowest byte of each lane's bits, four to a word."""
    builder, count = emitter.builder, row.type.columns
    bits = builder.bitcast(rows_of(emitter, row, row.type)[0], ir.VectorType(INT32, count))
    return emitter.pack(
        [builder.bitcast(builder.trunc(bits, ir.VectorType(ir.IntType(8), count)), emitter.result.vector)]
    )


@primitive(lambda quads: TileType(1, 4 * quads.columns))
def from_quads(emitter: Emitter, quads: Value) -> Any:
    """Each signed byte, as a float."""
    builder, count = emitter.builder, emitter.result.columns
    levels = builder.bitcast(rows_of(emitter, quads, quads.type)[0], ir.VectorType(ir.IntType(8), count))
    return emitter.pack([builder.sitofp(levels, emitter.result.vector)])


def _strands(emitter: Emitter, row: Value) -> Any:
    """Two lanes for each group: the sum of its even pairs, and that of its odd pairs."""
    return fold_lanes(emitter, emitter.builder.fadd, *rows_of(emitter, row, row.type), 16, 8, 4, 1)


def _for_each_group(row: TileType) -> TileType:
    return TileType(1, row.columns // INT8_GROUP)


@primitive(_for_each_group)
def largest_pairs(emitter: Emitter, row: Value) -> Any:
    """Each group's largest sum of an even lane and the next."""
    pairs = fold_lanes(emitter, emitter.builder.fadd, *rows_of(emitter, row, row.type), 1)
    return emitter.pack([fold_lanes(emitter, partial(larger, emitter, None), pairs, 8, 4, 2, 1)])


@primitive(_for_each_group)
def largest_strands(emitter: Emitter, row: Value) -> Any:
    """Each group's larger of the two `strand_sums`."""
    strands = _strands(emitter, row)
    return emitter.pack([fold_lanes(emitter, partial(larger, emitter, None), strands, 1)])


@primitive(lambda _: types.UniTuple(types.float32, 2))
def strand_sums(emitter: Emitter, row: Value) -> Any:
    """Of one group: the sum of the first pair of every four lanes, and that of the second."""
    strands = _strands(emitter, row)
    return emitter.pack([emitter.builder.extract_element(strands, INT32(lane)) for lane in (0, 1)])


@inline
def starting_at(first: int, second: int) -> int:
    """A lane whose sums over its first pair and its second start at these."""
    if ARM_DOT == "sdot":  # which is given the weights without their offset
        return 0
    return first + second if HAS_INT8_DOT else (first & 0xFFFF) + (second << 16)


def x86(avx2: str, avx512: str) -> str:
    return f"llvm.x86.avx512.{avx512}.512" if LANES == 16 else f"llvm.x86.avx2.{avx2}"


def _dot(emitter: Emitter, signed: Any, unsigned: Any, sums: Any) -> Any:
    builder = emitter.builder
    if ARM_DOT:
        weights, values = (builder.bitcast(each, BYTES) for each in (unsigned, signed))
        if ARM_DOT == "sdot":
            weights = builder.xor(weights, BYTES([-OFFSET] * 4 * LANES))
        sums = emitter.call(f"llvm.aarch64.neon.{ARM_DOT}.v4i32.v16i8", WORDS, sums, weights, values)
        return emitter.in_vector_register(sums, ordered=True)  # or LLVM would load far ahead, and spill
    if HAS_INT8_DOT:
        return emitter.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, unsigned, signed)
    if HAS_INT8_PAIRS:
        operands = (builder.bitcast(each, BYTES) for each in (unsigned, signed))
        pairs = emitter.call(x86("pmadd.ub.sw", "pmaddubs.w"), _HALVES, *operands)
    else:
        eight = _HALVES([8] * 2 * LANES)
        left, right = builder.bitcast(signed, _HALVES), builder.bitcast(unsigned, _HALVES)
        even_and_odd = (builder.shl(left, eight), builder.shl(right, eight)), (left, right)
        pairs = builder.add(
            *(builder.mul(builder.ashr(a, eight), builder.lshr(b, eight)) for a, b in even_and_odd)
        )
    sums = builder.bitcast(builder.add(builder.bitcast(sums, _HALVES), pairs), WORDS)
    if HAS_INT8_PAIRS:  # empty assembly pins the sum here, or LLVM would reorder the terms and spill
        return emitter.in_vector_register(sums, ordered=True)
    return sums


@primitive(lambda *operands: operands[2])
def accumulate_quads(emitter: Emitter, signed: Value, unsigned: Value, sums: Value) -> Any:
    """sums + the four products of each lane's signed and unsigned bytes.

    Neither pair of signed bytes may add up to more than ±128, or AVX2's instruction could saturate.
    """
    rows = zip(*(rows_of(emitter, each, emitter.result) for each in (signed, unsigned, sums)), strict=True)
    by_register = (zip(*(emitter.split(vector, LANES) for vector in row), strict=True) for row in rows)
    return emitter.pack([emitter.join([_dot(emitter, *each) for each in row]) for row in by_register])


def _total(emitter: Emitter, sums: Any) -> Any:
    builder, sixteen = emitter.builder, WORDS([16] * LANES)
    if HAS_INT8_DOT:
        return sums
    if HAS_INT8_PAIRS:
        halves, ones = builder.bitcast(sums, _HALVES), _HALVES([1] * 2 * LANES)
        return emitter.call(x86("pmadd.wd", "pmaddw.d"), WORDS, halves, ones)
    return builder.add(builder.ashr(builder.shl(sums, sixteen), sixteen), builder.ashr(sums, sixteen))


@primitive(lambda sums: sums.of(types.float32))
def widened(emitter: Emitter, sums: Value) -> Any:
    """Each lane's whole sum, as a float."""
    rows = (emitter.split(row, LANES) for row in rows_of(emitter, sums, sums.type))
    words = (emitter.join([_total(emitter, each) for each in row]) for row in rows)
    return emitter.pack([emitter.builder.sitofp(row, emitter.result.vector) for row in words])


@primitive(lambda tile: tile.of(types.int32))
def bits_of(emitter: Emitter, tile: Value) -> Any:
    """Each float's bits, as an integer."""
    rows = rows_of(emitter, tile, tile.type)
    return emitter.pack([emitter.builder.bitcast(row, emitter.result.vector) for row in rows])


@primitive(lambda tile: tile.of(types.float32))
def as_floats(emitter: Emitter, tile: Value) -> Any:
    """Each signed integer's value."""
    rows = rows_of(emitter, tile, tile.type)
    return emitter.pack([emitter.builder.sitofp(row, emitter.result.vector) for row in rows])
