"""Tiles: small matrices that live in vector registers, and their arithmetic.

Operators work lane by lane. A tile of one row is repeated to meet a taller one, and a number takes the
type of the tile that it meets. The vectors are LLVM's portable ones, so nothing here names a processor.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.simd.primitive import FLOAT, INT32, INT64, Emitter, Value, define, primitive
from numbaformer.kernels.cpu.simd.target import LANES, NR

Tile: TypeAlias = Any
"""In a kernel's annotations, a value whose Numba type is a `TileType`."""


class TileType(types.Type):  # type: ignore[misc]
    """Kernels pass an instance to say which shape they want, as in `full(0.0, ROW)`."""

    def __init__(self, rows: int, columns: int, element: Any = types.float32) -> None:
        self.rows, self.columns, self.element = rows, columns, element
        super().__init__(f"Tile({rows}, {columns}, {element})")

    def of(self, element: Any) -> "TileType":
        return TileType(self.rows, self.columns, element)

    @property
    def vector(self) -> Any:
        lane = {types.float32: FLOAT, types.boolean: ir.IntType(1)}.get(self.element, INT32)
        return ir.VectorType(lane, self.columns)


register_model(TileType)(
    lambda manager, tile: models.PrimitiveModel(manager, tile, ir.ArrayType(tile.vector, tile.rows))
)

VECTOR = TileType(1, LANES)
ROW = TileType(1, NR)  # several registers, so that chains of dependent instructions overlap
SQUARE = TileType(LANES, LANES)


def rows_of(emitter: Emitter, value: Value, like: TileType) -> list[Any]:
    """The vectors of a tile or a number, repeated to fill `like`."""
    if isinstance(value.type, TileType):
        return [emitter.builder.extract_value(value.code, r % value.type.rows) for r in range(like.rows)]
    return [emitter.splat(emitter.cast(value, like.element), like.columns)] * like.rows


def _common(*operands: Any) -> TileType | None:
    """The type in which tiles and numbers meet, if they can."""
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    if not tiles or not all(isinstance(operand, TileType | types.Number) for operand in operands):
        return None
    tallest = max(tiles, key=lambda tile: tile.rows)
    fits = all(tile in (tallest, TileType(1, tallest.columns, tallest.element)) for tile in tiles)
    return tallest if fits else None


def _truths(*operands: Any) -> TileType | None:
    common = _common(*operands)
    return None if common is None else common.of(types.boolean)


def _by_row(instruction: Callable[..., Any], emitter: Emitter, *operands: Value) -> Any:
    common = _common(*(operand.type for operand in operands))
    assert common is not None
    vectors = zip(*(rows_of(emitter, operand, common) for operand in operands), strict=True)
    return emitter.pack([instruction(emitter, common.element, *row) for row in vectors])


def _arithmetic(names: dict[Any, str], emitter: Emitter, element: Any, left: Any, right: Any) -> Any:
    return getattr(emitter.builder, names[element])(left, right)


def _intrinsic(name: str, emitter: Emitter, _: Any, *vectors: Any) -> Any:
    return emitter.call(f"llvm.{name}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


_PAIRS = (TileType, TileType), (TileType, types.Number), (types.Number, TileType)
_COMPARISONS = {types.float32: "fcmp_ordered", types.int32: "icmp_signed", types.uint32: "icmp_unsigned"}


def _compare(symbol: str, emitter: Emitter, element: Any, left: Any, right: Any) -> Any:
    return getattr(emitter.builder, _COMPARISONS[element])(symbol, left, right)


for _name, _float, _integer in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "lshr"),
]:
    _names = {types.float32: _float} | dict.fromkeys([types.int32, types.uint32, types.boolean], _integer)
    for _operator in (getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")):
        define(_operator, _common, partial(_by_row, partial(_arithmetic, _names)), *_PAIRS)

for _operator, _symbol in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}.items():
    define(_operator, _truths, partial(_by_row, partial(_compare, _symbol)), *_PAIRS)

define(abs, _common, partial(_by_row, partial(_intrinsic, "fabs")), (TileType,))
define(math.log, _common, partial(_by_row, partial(_intrinsic, "log")), (TileType,))
define(math.sqrt, _common, partial(_by_row, partial(_intrinsic, "sqrt")), (TileType,))


def _where_type(condition: Any, yes: Any, no: Any) -> TileType | None:
    if not isinstance(condition, TileType):
        return None
    return _common(yes, no) or condition.of(types.float32)


def _where(emitter: Emitter, condition: Value, yes: Value, no: Value) -> Any:
    vectors = (rows_of(emitter, value, emitter.result) for value in (condition, yes, no))
    return emitter.pack([emitter.builder.select(*row) for row in zip(*vectors, strict=True)])


define(maths.where, _where_type, _where, (TileType, types.Any, types.Any))

# (2**x - 1) / x on [-1/2, 1/2], highest power first. With it, exp2 is good to 1.5e-7 of its value.
_EXP2_SERIES = (1.5453163e-4, 1.3390863e-3, 9.6180826e-3, 5.5503571e-2, 2.4022651e-1, 6.9314719e-1)
_EXP2_FLOOR = -100.0  # below it the result is 0: masked scores vanish, and products stay clear of denormals
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x), biased as an exponent, in the lowest bits


def _exp2(emitter: Emitter, element: Any, x: Any) -> Any:
    builder, integers = emitter.builder, ir.VectorType(INT32, x.type.count)

    def constant(value: float) -> Any:
        return emitter.splat(FLOAT(float(np.float32(value))), x.type.count)

    rounded = builder.fadd(x, constant(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(rounded, constant(_ROUNDER)))
    series = constant(_EXP2_SERIES[0])
    for coefficient in (*_EXP2_SERIES[1:], 1.0):
        series = _intrinsic("fmuladd", emitter, element, series, fraction, constant(coefficient))
    power = builder.shl(builder.bitcast(rounded, integers), emitter.splat(INT32(23), x.type.count))
    product = builder.fmul(series, builder.bitcast(power, x.type))
    return builder.select(builder.fcmp_ordered("<", x, constant(_EXP2_FLOOR)), constant(0.0), product)


define(maths.exp2, _common, partial(_by_row, _exp2), (TileType,))


@primitive(lambda tile: tile)
def nearest_exponent(emitter: Emitter, tile: Value) -> Any:
    """The base 2 logarithm of each positive lane, rounded to a whole number."""
    builder, integers = emitter.builder, tile.type.of(types.int32).vector
    lowest = emitter.splat(INT32(int(np.float32(0.5**0.5).view(np.int32))), tile.type.columns)
    above = (builder.sub(builder.bitcast(row, integers), lowest) for row in rows_of(emitter, tile, tile.type))
    exponents = (builder.ashr(row, emitter.splat(INT32(23), tile.type.columns)) for row in above)
    return emitter.pack([builder.sitofp(row, tile.type.vector) for row in exponents])


def larger(emitter: Emitter, _: Any, left: Any, right: Any) -> Any:
    return emitter.builder.select(emitter.builder.fcmp_ordered(">", left, right), left, right)


@primitive(_common)
def maximum(emitter: Emitter, left: Value, right: Value) -> Any:
    """The larger in each lane, or `right` where either is NaN."""
    return _by_row(larger, emitter, left, right)


@primitive(_common)
def multiply_add(emitter: Emitter, left: Value, right: Value, addend: Value) -> Any:
    """left · right + addend, in one instruction where the processor has it."""
    return _by_row(partial(_intrinsic, "fmuladd"), emitter, left, right, addend)


@primitive(lambda _, shape: shape.instance_type)
def full(emitter: Emitter, value: Value, shape: Value) -> Any:
    """A tile of copies of a number or of a row."""
    return emitter.pack(rows_of(emitter, value, emitter.result))


@primitive(lambda _, shape: shape.instance_type.of(types.int32))
def count_from(emitter: Emitter, first: Value, shape: Value) -> Any:
    """first, first + 1, ... along each row, as signed integers."""
    steps = emitter.result.vector(list(range(emitter.result.columns)))
    return emitter.pack([emitter.builder.add(row, steps) for row in rows_of(emitter, first, emitter.result)])


@primitive(lambda tile: tile.of(types.uint32))
def unsigned(emitter: Emitter, tile: Value) -> Any:
    return tile.code


def fold_lanes(emitter: Emitter, combine: Callable[..., Any], vector: Any, *distances: int) -> Any:
    """For each distance in turn, combine the lanes that lie so far apart, which halves the vector."""
    for distance in distances:
        firsts = [lane for lane in range(vector.type.count) if not lane & distance]
        halves = (emitter.shuffle(vector, vector, [lane + i for lane in firsts]) for i in (0, distance))
        vector = combine(*halves)
    return vector


def _fold(instruction: Callable[..., Any], emitter: Emitter, row: Value) -> Any:
    """Combine the halves of a row until one lane is left, which fixes the order of the operations."""
    (vector,) = rows_of(emitter, row, row.type)
    while half := vector.type.count // 2:
        vector = fold_lanes(emitter, partial(instruction, emitter, types.float32), vector, half)
    return emitter.builder.extract_element(vector, INT32(0))


@primitive(lambda _: types.float32)
def lane_sum(emitter: Emitter, row: Value) -> Any:
    return _fold(partial(_arithmetic, {types.float32: "fadd"}), emitter, row)


@primitive(lambda _: types.float32)
def lane_maximum(emitter: Emitter, row: Value) -> Any:
    return _fold(larger, emitter, row)


@primitive(lambda square: TileType(1, square.columns, square.element))
def row_sums(emitter: Emitter, square: Value) -> Any:
    """Lane r is the sum of row r. Each round adds neighbours, and so fits two rows into one vector."""
    add = emitter.builder.fadd if square.type.element == types.float32 else emitter.builder.add
    size, rows = square.type.rows, rows_of(emitter, square, square.type)
    for unit, span in [(1, 4), (1, 4), (4, size), (4, size)][: size.bit_length() - 1]:
        starts = product(range(0, size, span), (0, size), range(0, span, 2 * unit), range(unit))
        firsts = [sum(parts) for parts in starts]
        seconds = [lane + unit for lane in firsts]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [add(emitter.shuffle(*pair, firsts), emitter.shuffle(*pair, seconds)) for pair in pairs]
    return emitter.pack(rows)


@primitive(lambda _: types.boolean)
def any_lane(emitter: Emitter, truths: Value) -> Any:
    bits = emitter.builder.bitcast(rows_of(emitter, truths, truths.type)[0], ir.IntType(truths.type.columns))
    return emitter.builder.icmp_unsigned("!=", bits, bits.type(0))


def _interleaved(emitter: Emitter, rows: list[Any], unit: int, span: int) -> list[Any]:
    """Transpose a matrix of pieces of `unit` lanes, within each `span` lanes of the rows.

    Interleaving the top half of the rows with the bottom half does that, if repeated log2(rows) times.
    """
    size, half = rows[0].type.count, len(rows) // 2
    zips = []
    for start in (0, span // 2):
        firsts = [base + start + i for base in range(0, size, span) for i in range(0, span // 2, unit)]
        zips.append([first + side + i for first in firsts for side in (0, size) for i in range(unit)])
    for _ in range(len(rows).bit_length() - 1):
        rows = [emitter.shuffle(rows[r], rows[r + half], lanes) for r in range(half) for lanes in zips]
    return rows


@primitive(lambda square: square)
def transposed(emitter: Emitter, square: Value) -> Any:
    """Blocks of 4 x 4 change places, and then each is transposed: shuffles within four lanes are cheapest."""
    size, rows = square.type.rows, rows_of(emitter, square, square.type)
    for r in range(4):
        rows[r::4] = _interleaved(emitter, rows[r::4], 4, size)
    for r in range(0, size, 4):
        rows[r : r + 4] = _interleaved(emitter, rows[r : r + 4], 1, 4)
    return emitter.pack(rows)


@primitive(lambda shape, *_: types.UniTuple(types.int64, shape.instance_type.rows))
def row_offsets(emitter: Emitter, shape: Value, rows: Value, stride: Value) -> Any:
    """Where a tile's rows lie, if there are only so many. The last is repeated in place of the others."""
    builder, last = emitter.builder, emitter.builder.sub(emitter.integer(rows), INT64(1))
    numbers = [emitter.call("llvm.smin.i64", INT64, INT64(r), last) for r in range(1, emitter.result.count)]
    return emitter.pack([INT64(0), *(builder.mul(number, emitter.integer(stride)) for number in numbers)])
