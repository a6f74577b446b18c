"""Intel's AMX: eight numbered registers of 16 x 16 words, and an instruction that multiplies two of them.

A word is a pair of bfloat16, four bytes, or a sum. Registers 0 to 3 hold a 2 x 2 grid of sums, 4 and 5 the
left operand's upper and lower rows, and 6 and 7 the right operand.
"""

import ctypes
import struct
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import ADDRESS, Floats, reach
from numbaformer.kernels.cpu.simd.primitive import FLOAT, INT64, Emitter, Value, nothing, primitive
from numbaformer.kernels.cpu.simd.target import HAS_AMX, NR

SIDE = 16
AREA = SIDE * SIDE
GRID = 2 * SIDE  # rows or columns of the sums
_SHAPES = struct.pack("B15x8H16x8B8x", 1, *[4 * SIDE] * 8, *[SIDE] * 8)  # each one's bytes a row, and rows
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def is_granted() -> bool:
    """Ask Linux for the registers. A process that used them without its leave would be killed."""
    if not (HAS_AMX and sys.platform == "linux"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def _emit(emitter: Emitter, name: str, *arguments: Any) -> None:
    emitter.call(f"llvm.x86.{name}", ir.VoidType(), *arguments)


def _on_register(*arguments: Any) -> Any:
    return types.void if isinstance(arguments[0], types.IntegerLiteral) else None


def _number(register: Value) -> Any:
    return ir.IntType(8)(register.type.literal_value)


def _rows(emitter: Emitter, pointer: Value, stride: Value) -> tuple[Any, Any]:
    """The address of `SIDE` rows, and their stride in bytes."""
    builder, words = emitter.builder, emitter.integer(stride)
    span = builder.add(builder.mul(words, INT64(SIDE - 1)), INT64(SIDE))
    return reach(emitter, pointer, INT64(0), span, FLOAT), builder.mul(words, INT64(4))


@primitive(nothing)
def claim(emitter: Emitter) -> None:
    """Ready this thread's registers."""
    builder = emitter.builder
    shapes = cgutils.global_constant(builder, "shapes", cgutils.make_bytearray(_SHAPES))
    _emit(emitter, "ldtilecfg", builder.bitcast(shapes, ADDRESS))


@primitive(nothing)
def release(emitter: Emitter) -> None:
    """Or the system would save their 8 kB at every switch of threads."""
    _emit(emitter, "tilerelease")


@primitive(_on_register)
def fill(emitter: Emitter, register: Value, pointer: Value, stride: Value) -> None:
    _emit(emitter, "tileloadd64", _number(register), *_rows(emitter, pointer, stride))


@primitive(_on_register)
def fill_once(emitter: Emitter, register: Value, pointer: Value, stride: Value) -> None:
    """The same, from memory that is not worth a place in L1."""
    _emit(emitter, "tileloaddt164", _number(register), *_rows(emitter, pointer, stride))


@primitive(_on_register)
def spill(emitter: Emitter, register: Value, pointer: Value, stride: Value) -> None:
    _emit(emitter, "tilestored64", _number(register), *_rows(emitter, pointer, stride))


@primitive(_on_register)
def add_product(emitter: Emitter, sums: Value, left: Value, right: Value, example: Value) -> None:
    """sums += left · right, on what `example` points at: pairs, or integers as signed by unsigned bytes."""
    name = "tdpbsud" if example.type.element == types.int32 else "tdpbf16ps"
    _emit(emitter, name, *map(_number, (sums, left, right)))


@primitive(nothing)
def clear_grid(emitter: Emitter) -> None:
    for register in range(4):
        _emit(emitter, "tilezero", ir.IntType(8)(register))


@inline
def fill_grid(row: Floats) -> None:
    """With copies of one row."""
    fill(0, row, 0)
    fill(1, row + SIDE, 0)
    fill(2, row, 0)
    fill(3, row + SIDE, 0)


@inline
def add_to_grid(upper: Any, lower: Any, panel: Any, tall: bool) -> None:
    """Two squares of the left operand, or unless `tall` only one, meet `GRID` columns of a panel."""
    fill(4, upper, SIDE)
    fill_once(6, panel, NR)
    add_product(0, 4, 6, panel)
    fill_once(7, panel + SIDE, NR)
    add_product(1, 4, 7, panel)
    if tall:
        fill(5, lower, SIDE)
        add_product(2, 5, 6, panel)
        add_product(3, 5, 7, panel)


@inline
def spill_grid(sums: Any) -> None:
    """Into rows of `NR`."""
    spill(0, sums, NR)
    spill(1, sums + SIDE, NR)
    spill(2, sums + SIDE * NR, NR)
    spill(3, sums + (SIDE * NR + SIDE), NR)
