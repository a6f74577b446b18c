"""Pointers into buffers, and moving tiles through them.

`pointer + n` is n elements on, `pointer[n]` is one element, and a pointer made from None is false.
Under NUMBA_BOUNDSCHECK=1 a pointer also carries its buffer's limits, and every access is checked.
"""

import operator
from typing import Annotated, Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from numbaformer.kernels.cpu.simd.primitive import (
    FLOAT,
    INT32,
    INT64,
    Emitter,
    Value,
    define,
    nothing,
    primitive,
)
from numbaformer.kernels.cpu.simd.target import LANES, MR, NEON, TUNING
from numbaformer.kernels.cpu.simd.tile import TileType, rows_of

CHECKED = bool(numba.config.BOUNDSCHECK)
POINTER_WORDS = 3 if CHECKED else 1  # the address, then the buffer's start and end
ADDRESS = FLOAT.as_pointer()  # every element is four bytes wide
POINTER = ir.ArrayType(ADDRESS, POINTER_WORDS)


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


register_model(PointerType)(lambda manager, pointer: models.PrimitiveModel(manager, pointer, POINTER))

# Python fills these with arrays or None; kernels see pointers.
Floats: TypeAlias = Annotated[Any, PointerType(types.float32)]
Integers: TypeAlias = Annotated[Any, PointerType(types.int32)]
Bits: TypeAlias = Annotated[Any, PointerType(types.uint32)]


def _address(emitter: Emitter, pointer: Value, offset: Any) -> Any:
    return emitter.builder.gep(emitter.builder.extract_value(pointer.code, 0), [offset])


def reach(emitter: Emitter, pointer: Value, offset: Any, count: Any, kind: Any) -> Any:
    """The address of `count` elements that are about to be read or written as a `kind`."""
    builder, address = emitter.builder, _address(emitter, pointer, offset)
    if CHECKED:
        start, end = (builder.extract_value(pointer.code, word) for word in (1, 2))
        before = builder.icmp_unsigned("<", address, start)
        after = builder.icmp_unsigned(">", builder.gep(address, [count]), end)
        touched = builder.icmp_signed(">", count, INT64(0))
        with cgutils.if_unlikely(builder, builder.and_(touched, builder.or_(before, after))):
            emitter.context.call_conv.return_user_exc(builder, IndexError, ("outside the buffer",))
    return builder.bitcast(address, kind.as_pointer())


def advance(emitter: Emitter, pointer: Value, offset: Value) -> Any:
    return emitter.builder.insert_value(pointer.code, _address(emitter, pointer, emitter.integer(offset)), 0)


def _element(emitter: Emitter, pointer: Value, index: Value) -> Any:
    kind = emitter.context.get_value_type(pointer.type.element)
    return reach(emitter, pointer, emitter.integer(index), INT64(1), kind)


def _get(emitter: Emitter, pointer: Value, index: Value) -> Any:
    element = Value(pointer.type.element, emitter.builder.load(_element(emitter, pointer, index)))
    return emitter.cast(element, emitter.result)


def _set(emitter: Emitter, pointer: Value, index: Value, value: Value) -> None:
    emitter.builder.store(emitter.cast(value, pointer.type.element), _element(emitter, pointer, index))


def _present(emitter: Emitter, pointer: Value) -> Any:
    return cgutils.is_not_null(emitter.builder, emitter.builder.extract_value(pointer.code, 0))


def _on_pointers(result: Any) -> Any:
    return lambda first=None, *_: result(first) if isinstance(first, PointerType) else None


def _scalar(pointer: PointerType) -> Any:
    return types.float32 if pointer.element == types.float32 else types.int64


for _operator in (operator.add, operator.iadd):
    define(_operator, _on_pointers(lambda pointer: pointer), advance, (PointerType, types.Integer))
define(operator.getitem, _on_pointers(_scalar), _get, (PointerType, types.Integer))
define(operator.setitem, _on_pointers(nothing), _set, (PointerType, types.Integer, types.Number))
for _truth in (bool, operator.truth):
    define(_truth, _on_pointers(lambda _: types.boolean), _present, (PointerType,))


@primitive(lambda _: PointerType(types.uint32))
def as_bits(emitter: Emitter, pointer: Value) -> Any:
    return pointer.code


@primitive(lambda _: PointerType(types.int32))
def as_integers(emitter: Emitter, pointer: Value) -> Any:
    return pointer.code


def _loaded(pointer: PointerType, shape: Any, *_: Any) -> Any:
    return shape.instance_type.of(pointer.element)


def _offsets(emitter: Emitter, tile: TileType, stride: Value | None) -> list[Any]:
    if stride is not None and isinstance(stride.type, types.UniTuple):
        return list(cgutils.unpack_tuple(emitter.builder, stride.code, tile.rows))
    return [emitter.builder.mul(INT64(row), emitter.integer(stride)) for row in range(tile.rows)]


@primitive(_loaded)
def load(emitter: Emitter, pointer: Value, shape: Value, stride: Value | None = None) -> Any:
    """A tile whose rows lie `stride` elements apart, or at a tuple of offsets."""
    tile = emitter.result
    places = (
        reach(emitter, pointer, offset, INT64(tile.columns), tile.vector)
        for offset in _offsets(emitter, tile, stride)
    )
    return emitter.pack([emitter.builder.load(place, align=4) for place in places])


@primitive(nothing)
def store(emitter: Emitter, pointer: Value, value: Value, stride: Value | None = None) -> None:
    tile = value.type
    for offset, row in zip(_offsets(emitter, tile, stride), rows_of(emitter, value, tile), strict=True):
        emitter.builder.store(row, reach(emitter, pointer, offset, INT64(tile.columns), tile.vector), align=4)


@primitive(_loaded)
def load_column(emitter: Emitter, pointer: Value, shape: Value, stride: Value) -> Any:
    """One element for each row, repeated along it."""
    tile = emitter.result
    places = (
        reach(emitter, pointer, offset, INT64(1), tile.vector.element)
        for offset in _offsets(emitter, tile, stride)
    )
    return emitter.pack([_broadcast(emitter, emitter.builder.load(place), tile) for place in places])


def _broadcast(emitter: Emitter, element: Any, tile: TileType) -> Any:
    """NEON multiplies by one lane of a register. Left alone, LLVM would copy the lane to all four first.

    It gets GEMM's own tile right, which has no spare registers for lanes that are loaded early.
    """
    if TUNING is not NEON or tile.rows == MR:
        return emitter.splat(element, tile.columns)
    lane = emitter.builder.insert_element(ir.VectorType(element.type, LANES)(ir.Undefined), element, INT32(0))
    pinned = emitter.in_vector_register(lane, ordered=False)
    return emitter.shuffle(pinned, pinned, [0] * tile.columns)


def _masked(emitter: Emitter, name: str, pointer: Value, tile: TileType, count: Any) -> tuple[str, Any, Any]:
    """The LLVM function, address and mask that reach only the first `count` elements of a row."""
    builder = emitter.builder
    lanes = ir.VectorType(INT32, tile.columns)(list(range(tile.columns)))
    mask = builder.icmp_signed("<", lanes, emitter.splat(builder.trunc(count, INT32), tile.columns))
    function = f"llvm.masked.{name}.v{tile.columns}{tile.vector.element.intrinsic_name}.p0"
    return function, reach(emitter, pointer, INT64(0), count, tile.vector), mask


@primitive(_loaded)
def load_part(emitter: Emitter, pointer: Value, shape: Value, count: Value, fill: Value | None = None) -> Any:
    """A row, of which at most `count` elements are read. The other lanes hold `fill`, or 0."""
    builder, tile, wanted = emitter.builder, emitter.result, emitter.integer(count)
    with builder.if_else(builder.icmp_signed(">=", wanted, INT64(tile.columns)), likely=True) as branches:
        with branches[0]:
            whole = load(emitter, pointer, shape), builder.block
        with branches[1]:
            function, address, mask = _masked(emitter, "load", pointer, tile, wanted)
            rest = tile.vector(None) if fill is None else rows_of(emitter, fill, tile)[0]
            vector = emitter.call(function, tile.vector, address, INT32(4), mask, rest)
            part = emitter.pack([vector]), builder.block
    return emitter.merge(whole, part)


@primitive(nothing)
def store_part(emitter: Emitter, pointer: Value, row: Value, count: Value) -> None:
    """Write at most `count` elements of a row."""
    builder, tile, wanted = emitter.builder, row.type, emitter.integer(count)
    with builder.if_else(builder.icmp_signed(">=", wanted, INT64(tile.columns)), likely=True) as branches:
        with branches[0]:
            store(emitter, pointer, row)
        with branches[1]:
            function, address, mask = _masked(emitter, "store", pointer, tile, wanted)
            emitter.call(function, ir.VoidType(), *rows_of(emitter, row, tile), address, INT32(4), mask)


@primitive(nothing)
def store_corner(
    emitter: Emitter, pointer: Value, value: Value, stride: Value, rows: Value, columns: Value, add: Value
) -> None:
    """Write at most `rows` x `columns` of a tile, or add that much of it to what is there."""
    builder, shape = emitter.builder, TileType(1, value.type.columns)
    vectors = rows_of(emitter, value, value.type)
    for number, offset in enumerate(_offsets(emitter, value.type, stride)):
        with builder.if_then(builder.icmp_signed(">", emitter.integer(rows), INT64(number)), likely=True):
            place = Value(pointer.type, advance(emitter, pointer, Value(types.int64, offset)))
            skipped = builder.block
            with builder.if_then(add.code):
                earlier = load_part(emitter._replace(result=shape), place, None, columns)
                added = builder.fadd(vectors[number], builder.extract_value(earlier, 0)), builder.block
            total = emitter.merge(added, (vectors[number], skipped))
            store_part(emitter, place, Value(shape, emitter.pack([total])), columns)


LINE = 16  # elements in a cache line
CACHE_LINE = TileType(1, LINE)


def _prefetch(emitter: Emitter, pointer: Value, shape: Value, stride: Value | None, locality: int) -> None:
    tile = shape.type.instance_type
    for offset in _offsets(emitter, tile, stride):
        for column in range(0, tile.columns, LINE):
            address = _address(emitter, pointer, emitter.builder.add(offset, INT64(column)))
            emitter.call("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(locality), INT32(1))


@primitive(nothing)
def prefetch(emitter: Emitter, pointer: Value, shape: Value, stride: Value | None = None) -> None:
    """Start bringing a tile into L2. It reads nothing, so any address will do."""
    _prefetch(emitter, pointer, shape, stride, 2)


@primitive(nothing)
def prefetch_near(emitter: Emitter, pointer: Value, shape: Value, stride: Value) -> None:
    """The same, into L1."""
    _prefetch(emitter, pointer, shape, stride, 3)
