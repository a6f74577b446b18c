"""The matrix multiply: out = epilogue(left · right + bias), on float32 or on bfloat16 pairs.

A task owns a block of the output. For each stretch of the depth, it sweeps its rows of `left`, which stay
in L2, past one panel of `right` after another. A panel is `[words, COLUMNS]` and contiguous. An element's
terms are added in an order that the depth alone fixes, so the blocks may follow the thread count.
"""

from typing import NamedTuple, TypeAlias

from numbaformer.kernels.cpu.bfloat16 import as_pairs, per_word, same_kind
from numbaformer.kernels.cpu.epilogue import EpilogueJob, finish, hash_rows
from numbaformer.kernels.cpu.jit import inline, subroutine
from numbaformer.kernels.cpu.launch import Kernel, pieces
from numbaformer.kernels.cpu.moves import round_up
from numbaformer.kernels.cpu.operands import Words, pack_across, pack_down, pack_strips
from numbaformer.kernels.cpu.pointer import (
    LINE,
    Bits,
    Floats,
    as_bits,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.steps import (
    BLOCK,
    FETCHED,
    STRIP_TURN,
    TURN,
    TWO_ROWS,
    take_step,
    take_strip,
    take_turns,
)
from numbaformer.kernels.cpu.target import COLUMNS, ROWS, TUNING
from numbaformer.kernels.cpu.tile import ROW, Tile, TileType, full

# Of a packed, transposed `left`. An odd count of lines spreads a column of them over all the cache's sets.
_PITCH = (pieces(pieces(TUNING.block_rows, COLUMNS) * COLUMNS, LINE) | 1) * LINE
# Scratch memory, in order: a tile, a panel, a block of `left`, and a dropout hash for each of its rows.
_PANEL = ROWS * COLUMNS
LEFT = _PANEL + TUNING.block_depth * COLUMNS
HASHES = LEFT + TUNING.block_depth * _PITCH
SCRATCH = HASHES + TUNING.block_rows + LINE
_STRIPS_ROWS, _STRIPS_COLUMNS = STRIP_TURN * ROWS, 384  # the least block that repays copying `left`


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int  # of a stretch
    across: int  # blocks side by side
    total: int  # blocks in all
    layers: int  # above 1, each stretch of each block is a task, and writes a layer of `out` of its own


class MultiplyJob(NamedTuple):
    left: Floats  # [rows, depth], or [depth, rows] if transposed
    transposed: bool
    right: Floats  # [depth, columns], or its panels if packed
    packed: bool
    out: Floats  # [layers, rows, columns]
    bias: Floats
    addend: Floats  # like `out`, and perhaps `out` itself; joins the sums before the epilogue
    left_sums: Floats  # [layers, rows]: if transposed, the sums of `left` over the depth are added to it
    rows: int
    columns: int
    depth: int
    blocks: Blocks
    has_epilogue: bool
    epilogue: EpilogueJob

    def flop(self) -> float:
        return 2 * self.rows * self.columns * self.depth


Results: TypeAlias = tuple[Floats, bool, Floats, bool]
"""Where a stretch's sums go, whether the bias joins them, what else does, and if the epilogue follows."""


@inline
def results_of(job: MultiplyJob, out: Floats, begin: int, start: int, depth: int) -> Results:
    """For the stretch at `start`, in a task whose first is at `begin`."""
    last = (start + depth == job.depth) & (job.has_epilogue != 0)
    return out, start == 0, out if start > begin else job.addend, last


@inline
def bias_at(job: MultiplyJob, column: int, wanted: bool) -> Tile:
    return (
        load_part(job.bias + column, ROW, job.columns - column) if bool(job.bias) & wanted else full(0.0, ROW)
    )


@inline
def _in_strips(job: MultiplyJob, spare: Words) -> bool:
    large = job.blocks.columns >= _STRIPS_COLUMNS and job.blocks.rows >= _STRIPS_ROWS
    return TUNING.strips and per_word(spare) == 1 and large and not job.transposed


@inline
def _prefetch_any(buffer: Floats, at: int, shape: TileType, stride: int) -> None:
    if buffer:
        prefetch(buffer + at, shape, stride)


@inline
def prefetch_results(job: MultiplyJob, out: Floats, last: bool, at: int, shape: TileType) -> None:
    """Fetch all that writing these results will touch."""
    prefetch(out + at, shape, job.columns)
    _prefetch_any(job.addend, at, shape, job.columns)
    if last:
        _prefetch_any(job.epilogue.saved, at, shape, job.columns)
        _prefetch_any(job.epilogue.slope_at, at, shape, job.columns)
        _prefetch_any(job.epilogue.residual, at, shape, job.columns)


@inline
def write_tile(job: MultiplyJob, sums: Tile, results: Results, at: int) -> None:
    """For a whole tile that no epilogue follows."""
    out, _, addend, _ = results
    if addend:
        store(out + at, sums + load(addend + at, BLOCK, job.columns), job.columns)
    else:
        store(out + at, sums, job.columns)


@subroutine
def write_rows(
    job: MultiplyJob,
    sums: Floats,
    results: Results,
    row: int,
    rows: int,
    column: int,
    hashes: Bits,
) -> None:
    """Finish a tile a row at a time, since an activation needs registers that a whole tile would fill."""
    (out, _, addend, last), count = results, job.columns - column
    for i in range(rows):
        at = (row + i) * job.columns + column
        z = load(sums + i * COLUMNS, ROW)
        if addend:
            z += load_part(addend + at, ROW, count)
        if last:
            z = finish(job.epilogue, z, at, column, count, hashes[i])
        store_part(out + at, z, count)


@subroutine
def _sweep(
    job: MultiplyJob,
    rows: tuple[int, int],
    column: int,
    words: int,
    left: tuple[Words, int, int],
    panel: Words,
    coming: tuple[Floats, int, int],
    results: Results,
    scratch: Floats,
) -> None:
    """Multiply some rows of `left` by the panel at `column`, over one stretch of the depth."""
    (top, bottom), columns, in_strips = rows, job.columns, _in_strips(job, panel)
    (corner, row_step, depth_step), (out, first, _, last) = left, results
    turn = STRIP_TURN if in_strips else TURN
    bias, whole = bias_at(job, column, first), words // turn * turn
    share = round_up(words, ROWS * TURN) // ROWS
    ahead = ROWS if row_step == words else 0  # the processor follows longer rows by itself

    row, tile = top, 0
    while row < bottom:
        at, next_left = row * columns + column, (corner + ROWS * row_step, ahead)
        # The first few tiles each fetch a column of lines of the next panel.
        below, line = divmod(tile * FETCHED, COLUMNS)
        next_panel = coming[0] + (below * coming[2] + line), coming[1]
        if below * coming[2] >= turn * coming[1]:
            next_panel = scratch, 0

        height = ROWS if row + ROWS <= bottom else min(2, bottom - row)
        finished = False
        if height == ROWS:
            sums, left = full(bias, BLOCK), (corner, row_step, depth_step)
            if in_strips:
                prefetch_results(job, out, last, at, BLOCK)
                sums = take_strip(sums, whole, corner, panel, next_panel)
            for i in range(0 if in_strips else ROWS):  # a row at a time, or a wide tile's burst would stall
                prefetch_results(job, out, last, at + i * columns, ROW)
                steps = i * share, min(whole, (i + 1) * share)
                if job.transposed:  # constant strides spare the loop a third of its other instructions
                    sums = take_turns(sums, BLOCK, steps, (corner, 1, _PITCH), panel, (corner, 0), next_panel)
                else:
                    sums = take_turns(sums, BLOCK, steps, (corner, row_step, 1), panel, next_left, next_panel)
            for k in range(whole, words):
                sums = take_step(sums, BLOCK, k, left, panel)
            finished = (not last) & (column + COLUMNS <= columns)
            if finished:
                write_tile(job, sums, results, at)
            else:
                store(scratch, sums, COLUMNS)
        else:
            left = corner, row_step * (height - 1), depth_step  # a lone row is read twice
            two = full(bias, TWO_ROWS)
            for k in range(words):
                two = take_step(two, TWO_ROWS, k, left, panel)
            store(scratch, two, COLUMNS)
        if not finished:
            write_rows(job, scratch, results, row, height, column, as_bits(scratch + (HASHES + row - top)))
        corner += ROWS * words if in_strips & (height == ROWS) else height * row_step
        row += height
        tile += 1


@subroutine
def add_left_sums(job: MultiplyJob, totals: Floats, top: int, bottom: int, start: int, depth: int) -> None:
    for row in range(top, bottom, COLUMNS):
        sums, total, count = full(0.0, ROW), totals + row, bottom - row
        for k in range(start, start + depth):
            sums += load_part(job.left + (k * job.rows + row), ROW, count)
        store_part(total, load_part(total, ROW, count) + sums, count)


@inline
def block_of(job: MultiplyJob, task: int) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int], int]:
    """A task's range of rows, of columns and of the depth, and its layer."""
    blocks = job.blocks
    layer, block = divmod(task, blocks.total)
    top, left = block // blocks.across * blocks.rows, block % blocks.across * blocks.columns
    bottom, right = min(top + blocks.rows, job.rows), min(left + blocks.columns, job.columns)
    begin = layer * blocks.depth
    end = job.depth if blocks.layers == 1 else min(job.depth, begin + blocks.depth)
    return (top, bottom), (left, right), (begin, end), layer


@inline
def next_panel_at(column: int, first_column: int, end_column: int, start: int, depth: int) -> tuple[int, int]:
    """The column and the start in depth of the panel that a task takes after this one."""
    return (column + COLUMNS, start) if column + COLUMNS < end_column else (first_column, start + depth)


@inline
def _multiply_block(job: MultiplyJob, task: int, scratch: Floats, spare: Words) -> None:
    blocks, columns, step = job.blocks, job.columns, per_word(spare)
    (top, bottom), (first_column, end_column), (begin, end), layer = block_of(job, task)
    out = job.out + layer * job.rows * columns
    hash_rows(job.epilogue.dropout, top, bottom - top, 0, as_bits(scratch + HASHES))
    for start in range(begin, end, blocks.depth):
        depth = min(blocks.depth, end - start)
        if job.transposed:
            pack_down(
                spare + LEFT, _PITCH, job.left + (start * job.rows + top), job.rows, depth, bottom - top
            )
            left = spare + LEFT, 1, _PITCH
            if bool(job.left_sums) & (first_column == 0):
                add_left_sums(job, job.left_sums + layer * job.rows, top, bottom, start, depth)
        elif _in_strips(job, spare):
            source = job.left + (top * job.depth + start)
            pack_strips(scratch + LEFT, source, job.depth, bottom - top, depth, scratch)
            left = spare + LEFT, 1, ROWS
        else:
            source = job.left + (top * job.depth + start)
            corner, stride = pack_across(spare + LEFT, source, job.depth, bottom - top, depth)
            left = corner, stride, 1
        results = results_of(job, out, begin, start, depth)

        for column in range(first_column, end_column, COLUMNS):
            next_column, next_start = next_panel_at(column, first_column, end_column, start, depth)
            if job.packed:
                words = (job.depth + step - 1) // step
                panel = same_kind(job.right, spare) + (column * words + start // step * COLUMNS)
                coming = job.right + (next_column * words + next_start // step * COLUMNS), COLUMNS, COLUMNS
            else:
                panel, source = spare + _PANEL, job.right + (start * columns + column)
                pack_down(panel, COLUMNS, source, columns, depth, min(COLUMNS, columns - column))
                coming = job.right + (next_start * columns + next_column), step * columns, columns
            _sweep(
                job, (top, bottom), column, (depth + step - 1) // step, left, panel, coming, results, scratch
            )


@Kernel
def multiply_floats(job: MultiplyJob, task: int, scratch: Floats) -> None:
    _multiply_block(job, task, scratch, scratch)


@Kernel
def multiply_pairs(job: MultiplyJob, task: int, scratch: Floats) -> None:
    _multiply_block(job, task, scratch, as_pairs(scratch))
