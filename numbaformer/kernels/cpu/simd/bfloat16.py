"""bfloat16 operands: pairs of neighbours in k, one to a 32-bit lane, and their dot product.

A pair is as wide as a float32, so the same pointers, tiles and loops serve both. The instructions
round to nearest, and take denormals as 0.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from numbaformer.kernels.cpu.simd.functions import define_call
from numbaformer.kernels.cpu.simd.pointer import PointerType
from numbaformer.kernels.cpu.simd.primitive import FLOAT, INT32, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.target import LANES
from numbaformer.kernels.cpu.simd.tile import TileType, multiply_add, rows_of


class _PairType(types.Type):  # type: ignore[misc]
    pass


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for LLVM's `bfloat`."""

    def _to_string(self) -> str:
        return "bfloat"


PAIR = _PairType("bfloat16 pair")
register_model(_PairType)(lambda manager, pair: models.PrimitiveModel(manager, pair, INT32))
_HALVES, _WORDS = ir.VectorType(_BFloat(), 2 * LANES), ir.VectorType(INT32, LANES)
_ADJACENT = list(range(2 * LANES))
_INTERLEAVED = [lane // 2 + lane % 2 * LANES for lane in _ADJACENT]


def _rounded(emitter: Emitter, low: list[Any], high: list[Any], order: list[int]) -> Any:
    words = []
    for first, second in zip(low, high, strict=True):
        halves = emitter.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)
        shorts = emitter.builder.bitcast(halves, ir.VectorType(ir.IntType(16), 2 * LANES))
        words.append(emitter.builder.bitcast(emitter.shuffle(shorts, shorts, order), _WORDS))
    return emitter.pack([emitter.join(words)])


@primitive(lambda row, _: row.of(PAIR))
def pair_rows(emitter: Emitter, upper: Value, lower: Value) -> Any:
    """Each element of one row with the one below it."""
    registers = (emitter.split(rows_of(emitter, row, row.type)[0], LANES) for row in (upper, lower))
    return _rounded(emitter, next(registers), next(registers), _INTERLEAVED)


@primitive(lambda row: TileType(1, row.columns // 2, PAIR))
def pair_neighbours(emitter: Emitter, row: Value) -> Any:
    """Each even element of a row with the one after it."""
    registers = emitter.split(rows_of(emitter, row, row.type)[0], LANES)
    return _rounded(emitter, registers[::2], registers[1::2], _ADJACENT)


@primitive(lambda pairs, _: pairs.of(types.float32))
def widened(emitter: Emitter, pairs: Value, which: Value) -> Any:
    """Element 0 or 1 of each pair. A bfloat16 is the upper half of a float32, so any processor can do it."""
    builder, columns = emitter.builder, pairs.type.columns
    distance = builder.sub(INT32(16), builder.shl(emitter.cast(which, types.int32), INT32(4)))
    shift, mask = (emitter.splat(each, columns) for each in (distance, INT32(-1 << 16)))
    words = (builder.bitcast(row, mask.type) for row in rows_of(emitter, pairs, pairs.type))
    upper_halves = (builder.and_(builder.shl(row, shift), mask) for row in words)
    return emitter.pack([builder.bitcast(row, emitter.result.vector) for row in upper_halves])


def _dot_product(emitter: Emitter, *operands: Value) -> Any:
    def dot(left: Any, right: Any, sums: Any) -> Any:
        halves = (emitter.builder.bitcast(pairs, _HALVES) for pairs in (left, right))
        return emitter.call("llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(FLOAT, LANES), sums, *halves)

    rows = zip(*(rows_of(emitter, operand, emitter.result) for operand in operands), strict=True)
    parts = (map(dot, *(emitter.split(vector, LANES) for vector in row)) for row in rows)
    return emitter.pack([emitter.join(list(part)) for part in parts])


@primitive(lambda _: PointerType(PAIR))
def as_pairs(emitter: Emitter, pointer: Value) -> Any:
    return pointer.code


@primitive(lambda _, example: example)
def same_kind(emitter: Emitter, pointer: Value, example: Value) -> Any:
    """A pointer, retyped to hold what `example` holds."""
    return pointer.code


@primitive(lambda _: types.int64)
def per_word(emitter: Emitter, pointer: Value) -> Any:
    """How many steps of k one element at this pointer covers."""
    return ir.IntType(64)(2 if pointer.type.element == PAIR else 1)


@primitive(lambda *operands: operands[2])
def accumulate(emitter: Emitter, left: Value, right: Value, sums: Value) -> Any:
    """sums + left · right, lane by lane. A lane of pairs adds both of its products."""
    return (_dot_product if left.type.element == PAIR else multiply_add)(emitter, left, right, sums)


def by_kind(for_floats: Callable[..., Any], for_pairs: Callable[..., Any]) -> Callable[..., Any]:
    """One name for two functions. What its first argument points at chooses, as the kernel compiles."""

    def either(*_: Any) -> Any:
        raise TypeError("this exists only inside kernels")

    def choose(target: PointerType, *_: Any) -> Callable[..., Any]:
        return for_pairs if target.element == PAIR else for_floats

    return define_call(either, choose, inlined=False)
