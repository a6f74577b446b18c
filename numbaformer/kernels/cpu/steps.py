"""The centre of a matrix multiply: a tile of sums steps down a panel, which is `[depth, COLUMNS]`."""

from typing import TypeAlias

from numbaformer.kernels.cpu.bfloat16 import accumulate
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.operands import Words
from numbaformer.kernels.cpu.pointer import LINE, load, load_column, prefetch
from numbaformer.kernels.cpu.target import COLUMNS, ROWS, TUNING
from numbaformer.kernels.cpu.tile import ROW, Tile, TileType

BLOCK = TileType(ROWS, COLUMNS)
TWO_ROWS = TileType(2, COLUMNS)  # for the last rows
TURN = 4  # steps that share the cost of a loop's counting and prefetching
STRIP_TURN = 2 * TURN  # a strip needs no prefetching, so more can
RUN = STRIP_TURN if TUNING.strips else 64  # steps for which each row of a packed left operand lies together
FETCHED = min(COLUMNS, 2 * LINE)  # elements of each coming operand, in a turn
RUN_FETCHED = FETCHED if TUNING.strips else FETCHED * RUN // TURN
_FETCHED_LINES = TileType(1, FETCHED)

Left: TypeAlias = tuple[Words, int, int]
"""The left operand's corner, and its strides from row to row and from step to step."""

Coming: TypeAlias = tuple[Words, int]
"""Where an operand that will soon be wanted starts, and its stride from step to step."""


@inline
def take_step(sums: Tile, shape: TileType, k: int, left: Left, panel: Words) -> Tile:
    """sums + column k of `left` · row k of the panel."""
    corner, row_step, depth_step = left
    column = load_column(corner + k * depth_step, shape, row_step)
    return accumulate(column, load(panel + k * COLUMNS, ROW), sums)


@inline
def take_turns(
    sums: Tile,
    shape: TileType,
    steps: tuple[int, int],
    left: Left,
    panel: Words,
    first: Coming,
    second: Coming,
) -> Tile:
    """A range of steps that is a whole number of turns, while parts of two operands move into the cache."""
    k, end = steps
    while k < end:
        sums = take_step(sums, shape, k, left, panel)
        sums = take_step(sums, shape, k + 1, left, panel)
        prefetch(first[0] + k * first[1], _FETCHED_LINES)
        sums = take_step(sums, shape, k + 2, left, panel)
        sums = take_step(sums, shape, k + 3, left, panel)
        prefetch(second[0] + k * second[1], _FETCHED_LINES)
        k += TURN
    return sums


@inline
def _take_four(sums: Tile, k: int, left: Left, panel: Words) -> Tile:
    sums = take_step(take_step(sums, BLOCK, k, left, panel), BLOCK, k + 1, left, panel)
    return take_step(take_step(sums, BLOCK, k + 2, left, panel), BLOCK, k + 3, left, panel)


@inline
def take_strip(sums: Tile, steps: int, strip: Words, panel: Words, coming: Coming) -> Tile:
    """`take_turns` for a left operand that is `[steps, ROWS]`, and steps that are whole strip turns."""
    left, k = (strip, 1, ROWS), 0
    while k < steps:
        prefetch(coming[0] + k * coming[1], _FETCHED_LINES)
        sums = _take_four(_take_four(sums, k, left, panel), k + TURN, left, panel)
        k += STRIP_TURN
    return sums


@inline
def _take_turn(sums: Tile, k: int, left: Left, panel: Words, coming: Words) -> Tile:
    sums = take_step(take_step(sums, BLOCK, k, left, panel), BLOCK, k + 1, left, panel)
    prefetch(coming, _FETCHED_LINES)  # here in the middle, it keeps LLVM from spilling a sum
    return take_step(take_step(sums, BLOCK, k + 2, left, panel), BLOCK, k + 3, left, panel)


@inline
def take_runs(sums: Tile, steps: int, runs: Words, panel: Words, coming: Words) -> Tile:
    """For a left operand that is `[steps / RUN, ROWS, RUN]`. Each run fetches `RUN_FETCHED` of `coming`."""
    for _ in range(steps // RUN):
        left, k = (runs, RUN, 1), 0
        if TUNING.strips:
            sums = _take_four(_take_turn(sums, 0, left, panel, coming), TURN, left, panel)
        else:
            while k < RUN:
                sums = _take_turn(sums, k, left, panel, coming + k * (FETCHED // TURN))
                k += TURN
        runs, panel, coming = runs + ROWS * RUN, panel + RUN * COLUMNS, coming + RUN_FETCHED
    return sums
