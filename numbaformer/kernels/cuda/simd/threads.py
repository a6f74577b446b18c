"""Where a thread is, and how the threads of a warp or a block combine their values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbaformer.kernels.cuda.simd.pointer import Shared, read, write
from numbaformer.kernels.cuda.simd.tile import (
    INT,
    Tile,
    across,
    as_tile,
    asm,
    fold,
    maximum,
    minimum,
    row_sums,
    special_register,
)

Combine = Callable[[Tile, Tile], Tile]
BLOCK = 256  # threads, in every kernel that is not a GEMM
WARPS = BLOCK // 32
SCRATCH_BYTES = 64
plus: Combine = Tile.__add__


def thread() -> Any:
    return special_register("tid.x")


def lane() -> Any:
    return thread() & 31


def warp() -> Any:
    return thread() >> 5


def block() -> tuple[Any, Any, Any]:
    return special_register("ctaid.x"), special_register("ctaid.y"), special_register("ctaid.z")


def block_in_rows(length: Any) -> tuple[Any, Any]:
    """The block's row and column, with the grid's first axis seen as rows of this length."""
    return block()[0] // length, block()[0] % length


def blocks() -> Any:
    return special_register("nctaid.x")


def barrier() -> None:
    asm("bar.sync 0;")


def shuffle(x: Tile, mode: str, other: Any) -> Tile:
    """x in another lane: lane `other` in mode `idx`, or this lane xor `other` in mode `bfly`."""
    text, source = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", as_tile(other, INT).item()
    return Tile(np.frompyfunc(lambda value: asm(text, [value.type], value, source)[0], 1, 1)(x.values))


def over_lanes(x: Tile, combine: Combine, lanes: int = 32) -> Tile:
    """x combined over each group of adjacent lanes. Every lane gets the result."""
    for step in range(lanes.bit_length() - 1):
        x = combine(x, shuffle(x, "bfly", 1 << step))
    return x


def lane_sums(x: Tile, lanes: int = 32) -> Any:
    """The sum of each row, which a group of adjacent lanes holds between them."""
    return over_lanes(row_sums(x), plus, lanes)


def over_block(x: Tile, combine: Combine) -> Tile:
    """One value from each thread, combined. It needs `SCRATCH_BYTES` of shared memory."""
    scratch = Shared.at(0, "int32" if x.kind == INT else "float32", 1, WARPS)
    write(scratch, 0, warp(), over_lanes(x, combine), only=lane() == 0)
    barrier()
    result = fold(read(scratch, 0, across(0, WARPS), 4), combine)
    barrier()
    return result


def block_sum(x: Tile) -> Any:
    return over_block(row_sums(x), plus)


def block_maximum(x: Tile) -> Any:
    return over_block(x, maximum)


def block_minimum(x: Tile) -> Any:
    return over_block(x, minimum)
