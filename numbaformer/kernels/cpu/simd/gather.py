"""Tiles whose rows lie anywhere, as the slots of a KV cache do."""

from typing import Any

from numba import types
from numba.core import cgutils

from numbaformer.kernels.cpu.simd.pointer import advance, load, load_part, reach
from numbaformer.kernels.cpu.simd.primitive import INT32, INT64, Emitter, Value, primitive
from numbaformer.kernels.cpu.simd.tile import TileType


@primitive(lambda _, shape, __: types.UniTuple(types.int64, shape.instance_type.rows))
def listed_offsets(emitter: Emitter, rows: Value, shape: Value, stride: Value) -> Any:
    """Where a tile's rows lie, from a list of their numbers."""
    builder = emitter.builder
    places = (reach(emitter, rows, INT64(r), INT64(1), INT32) for r in range(emitter.result.count))
    numbers = (builder.sext(builder.load(place), INT64) for place in places)
    return emitter.pack([builder.mul(number, emitter.integer(stride)) for number in numbers])


@primitive(lambda pointer, shape, *_: shape.instance_type.of(pointer.element))
def load_columns(emitter: Emitter, pointer: Value, shape: Value, offsets: Value, count: Value) -> Any:
    """A tile with its rows at these offsets, of which at most `count` columns are read. The others hold 0."""
    builder, tile = emitter.builder, emitter.result
    one_row = emitter._replace(result=TileType(1, tile.columns, tile.element))
    is_whole = builder.icmp_signed(">=", emitter.integer(count), INT64(tile.columns))
    with builder.if_else(is_whole, likely=True) as branches:
        with branches[0]:
            whole = load(emitter, pointer, shape, offsets), builder.block
        with branches[1]:
            rows = []
            for offset in cgutils.unpack_tuple(builder, offsets.code, tile.rows):
                place = Value(pointer.type, advance(emitter, pointer, Value(types.int64, offset)))
                rows.append(builder.extract_value(load_part(one_row, place, None, count), 0))
            part = emitter.pack(rows), builder.block
    return emitter.merge(whole, part)
