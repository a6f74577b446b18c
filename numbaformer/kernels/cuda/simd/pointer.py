"""Moving tiles between registers, shared memory and global memory.

Every access to global memory is checked against its matrix's edges: outside them, loads give 0 and
stores do nothing. That is all there is to ragged shapes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from numbaformer.kernels.cuda.simd.tile import (
    ADDRESS,
    FLOAT,
    HALF_WORD,
    INT,
    Tile,
    across,
    apply,
    as_tile,
    asm,
    builder,
    for_turing,
    registers,
    reinterpret,
    special_register,
    where,
)

ITEM_SIZES = {"bfloat16": 2, "float32": 4, "int32": 4}
_CHUNK = 16  # bytes: the widest access of one thread
PANEL = 64  # bfloat16 columns in the 128 bytes that one swizzle covers


@dataclass(frozen=True, eq=False)
class Matrix:
    """Rows in global memory. If `aligned`, each starts and ends on a multiple of 8 elements."""

    address: Any
    rows: Any
    columns: Any
    stride: Any
    dtype: str
    aligned: bool

    @property
    def present(self) -> Any:
        return self.address > 0

    def locate(self, rows: Any, columns: Any) -> Tile:
        def wide(x: Any) -> Tile:
            return apply(lambda value: builder().sext(value, ADDRESS), x)

        def offset(rows: Any, columns: Any) -> Any:
            return wide(rows) * wide(self.stride * size) + wide(columns) * size

        # Distances from the tile's corner are mostly constants, which an access adds for nothing.
        rows, columns, size = as_tile(rows), as_tile(columns), ITEM_SIZES[self.dtype]
        row, column = Tile(rows.values.flat[0]), Tile(columns.values.flat[0])
        located: Tile = self.address + offset(row, column) + offset(rows - row, columns - column)
        return located

    def holds(self, rows: Any, columns: Any) -> Tile:
        def below(index: Any, limit: Any) -> Any:
            return builder().icmp_unsigned("<", index, limit)  # which rules out negative indices too

        return apply(below, rows, self.rows) & apply(below, columns, self.columns)


def window(matrix: Matrix, row: Any, rows: Any, column: Any, columns: Any) -> Matrix:
    return replace(matrix, address=matrix.locate(row, column), rows=as_tile(rows), columns=as_tile(columns))


@dataclass(frozen=True, eq=False)
class Shared:
    """A block's tile in shared memory. `transposed` only changes how `multiply` reads it.

    To spread a column over the banks, rows are padded by one chunk; or, if `swizzled`, cut into panels
    in which a chunk's place is its index xor its row, the layout that Hopper's tensor cores read.
    """

    address: Any
    dtype: str
    rows: int
    columns: int
    swizzled: bool = False
    transposed: bool = False

    @staticmethod
    def at(offset: Any, dtype: str, rows: int, columns: int, swizzled: bool = False) -> "Shared":
        module = builder().module
        if "dynamic_shared" not in module.globals:
            memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "dynamic_shared", addrspace=3)
            memory.linkage, memory.align = "external", 1024
        start = Tile(builder().ptrtoint(module.globals["dynamic_shared"], INT))
        return Shared(start + offset, dtype, rows, columns, swizzled)

    @property
    def T(self) -> "Shared":
        return replace(self, transposed=not self.transposed)

    def locate(self, rows: Any, columns: Any) -> Tile:
        rows, columns, size = as_tile(rows), as_tile(columns), ITEM_SIZES[self.dtype]
        if self.swizzled:
            within = (columns % PANEL * size) ^ ((rows & 7) * _CHUNK)
            offset = (columns // PANEL * self.rows + rows) * (PANEL * size) + within
        else:
            offset = rows * (self.columns * size + _CHUNK) + columns * size
        located: Tile = offset + self.address
        return located


def shared_bytes(dtype: str, rows: int, columns: int, swizzled: bool = False) -> int:
    return rows * (columns * ITEM_SIZES[dtype] + (0 if swizzled else _CHUNK))


shared = Shared.at


def pack_pair(low: Any, high: Any) -> Any:
    if for_turing.get():
        return (_round_to_bfloat16(Tile(low)) | _round_to_bfloat16(Tile(high)) << 16).item()
    return asm("cvt.rn.bf16x2.f32 $0, $1, $2;", [INT], high, low, pure=True)[0]


def _round_to_bfloat16(x: Tile) -> Tile:
    """Ties go to even. A NaN's bits could carry into the sign, so it is replaced."""
    bits = reinterpret(x, INT)
    return where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)


def unpack_pair(word: Any) -> list[Any]:
    bits = Tile(word)
    return [reinterpret(half, FLOAT).item() for half in (bits << 16, bits & 0xFFFF0000)]


def _vector(kind: Any, count: int, first: int) -> tuple[str, str]:
    """An access's suffix and its registers."""
    bits = "b16" if kind == HALF_WORD else "b32"
    return (bits, f"${first}") if count == 1 else (f"v{count}.{bits}", registers(first, count))


def _guarded(text: str, operand: int) -> str:
    return f"{{ .reg .pred inside; setp.ne.b32 inside, ${operand}, 0; @inside {text} }}"


def _get(space: str, address: Any, guard: Any, kind: Any, count: int) -> list[Any]:
    suffix, target = _vector(kind, count, 0)
    text = f"ld.{space}.{suffix} {target}, [${count}];"
    if guard is None:
        return list(asm(text, [kind] * count, address))
    operands = address, builder().zext(guard, INT), *[kind(0)] * count
    return list(asm(_guarded(text, count + 1), [kind] * count, *operands, tied=True))


def _put(space: str, address: Any, guard: Any, words: list[Any]) -> None:
    suffix, source = _vector(words[0].type, len(words), 1)
    text = f"st.{space}.{suffix} [$0], {source};"
    if guard is None:
        asm(text, (), address, *words)
    else:
        asm(_guarded(text, len(words) + 1), (), address, *words, builder().zext(guard, INT))


def _get_run(space: str, dtype: str, address: Any, guard: Any, run: int) -> list[Any]:
    if dtype != "bfloat16":
        return _get(space, address, guard, INT if dtype == "int32" else FLOAT, run)
    if run == 1:
        return unpack_pair(builder().zext(_get(space, address, guard, HALF_WORD, 1)[0], INT))[:1]
    return [half for word in _get(space, address, guard, INT, run // 2) for half in unpack_pair(word)]


def _put_run(space: str, dtype: str, address: Any, guard: Any, values: list[Any]) -> None:
    if dtype == "bfloat16" and len(values) == 1:
        values = [builder().trunc(pack_pair(values[0], values[0]), HALF_WORD)]
    elif dtype == "bfloat16":
        values = list(map(pack_pair, values[::2], values[1::2]))
    _put(space, address, guard, values)


def _runs(
    place: Matrix | Shared, rows: Any, columns: Any, run: int, only: Any
) -> tuple[str, int, tuple[int, ...], Iterator[tuple[Any, Any]]]:
    """The state space, the elements in one access, the tile's shape, and each access's address and guard."""
    rows, columns = (Tile(np.atleast_2d(as_tile(x).values)) for x in (rows, columns))
    shape = np.broadcast_shapes(rows.shape, columns.shape)
    outer = isinstance(place, Matrix)
    run = min(run, _CHUNK // ITEM_SIZES[place.dtype]) if getattr(place, "aligned", True) else 1
    addresses = place.locate(rows, columns[:, ::run]).values
    if isinstance(place, Matrix):
        inside = place.holds(rows, columns[:, ::run])
        only = inside if only is None else inside & only
    guards = np.broadcast_to(np.array(None) if only is None else only.values, addresses.shape)
    return "global" if outer else "shared", run, shape, zip(addresses.flat, guards.flat, strict=True)


def read(source: Matrix | Shared, rows: Any, columns: Any, run: int = 1) -> Any:
    """source[rows, columns], as float32 or int32. `columns` come in aligned runs of `run` neighbours."""
    space, run, shape, accesses = _runs(source, rows, columns, run, None)
    values = [_get_run(space, source.dtype, address, guard, run) for address, guard in accesses]
    return Tile(np.array(values, object).reshape(shape))


def write(target: Matrix | Shared, rows: Any, columns: Any, x: Tile, run: int = 1, only: Any = None) -> None:
    """target[rows, columns] = x, in the threads for which `only` holds."""
    space, run, shape, accesses = _runs(target, rows, columns, run, only)
    groups = np.broadcast_to(x.values, shape).reshape(-1, run)
    for (address, guard), values in zip(accesses, groups, strict=True):
        _put_run(space, target.dtype, address, guard, list(values))


def write_if(only: Tile, target: Matrix | Shared, rows: Any, columns: Any, x: Tile) -> None:
    write(target, rows, columns, x, only=only)


def start_copy(target: Shared, source: Matrix, row: Any, column: Any, threads: int) -> None:
    """The whole block fills `target` from that corner of `source`, in the background if it is aligned."""
    run = _CHUNK // ITEM_SIZES[source.dtype]
    if not source.aligned:
        run = min(run, target.rows * target.columns // threads)
    per_row = min(threads, target.columns // run)
    rows_at_once = threads // per_row
    assert target.rows % rows_at_once == 0, "every thread must have a place in the target"
    thread = special_register("tid.x")
    own_row, own_column = thread // per_row, thread % per_row * run
    first, place = source.locate(own_row + row, own_column + column), target.locate(own_row, own_column)
    loaded = []
    for down in range(0, target.rows, rows_at_once):
        for right in range(0, target.columns, per_row * run):
            rows, columns = own_row + row + down, own_column + column + right
            if not source.aligned:
                write(
                    target,
                    own_row + down,
                    across(own_column + right, run),
                    read(source, rows, across(columns, run)),
                    run,
                )
                continue
            # Steps of 8 rows keep the swizzle, so every address is the first one plus a constant.
            to = place + (target.locate(down, right) - target.address)
            origin = first + (source.locate(down, right) - source.address)
            inside = source.holds(rows, columns)
            if for_turing.get():  # through registers, with every load under way before the first store
                loaded.append((to.item(), _get("global", origin.item(), inside.item(), INT, _CHUNK // 4)))
                continue
            size = where(inside, _CHUNK, 0)  # the rest of the chunk becomes zeros
            asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", (), to.item(), origin.item(), size.item())
    for address, words in loaded:
        _put("shared", address, None, words)


def commit_copies() -> None:
    """Close a group of copies."""
    if not for_turing.get():
        asm("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    """Wait for all but this thread's latest `pending` groups. A barrier then covers the other threads'."""
    if not for_turing.get():
        asm(f"cp.async.wait_group {pending};")
