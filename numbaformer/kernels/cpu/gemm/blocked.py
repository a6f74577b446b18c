"""C = epilogue(A · B + bias), on float32 or on bfloat16 pairs, blocked for the caches as in BLIS.

A task owns a block of C. Three loops surround the microkernel:

    for each KC block of k:           the task's rows of A stay in L2
        for each NR-wide panel of B:  the panel stays in L1
            for each MR rows of A:    a tile of C stays in registers

k alone fixes the order of an element's terms, so the blocks may follow the thread count.
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.epilogue import EpilogueJob, finish, hash_rows
from numbaformer.kernels.cpu.gemm.b_operand import (
    PANELS,
    SPARE,
    B,
    NextPanel,
    b_at,
    next_panel,
    pack_b,
    prefetch_for,
)
from numbaformer.kernels.cpu.gemm.microkernel import (
    PACKED_UNROLL,
    TILE,
    TWO_ROWS,
    UNROLL,
    Prefetch,
    Strided,
    microkernel,
    packed_microkernel,
    rank_one_update,
)
from numbaformer.kernels.cpu.gemm.packing import (
    Words,
    pack_a_panels,
    pack_across,
    pack_down,
    pack_transposed_a_panels,
    panel_pitch,
)
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.simd.bfloat16 import as_pairs, per_word, same_kind
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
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
from numbaformer.kernels.cpu.simd.target import MR, NR, TUNING
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType, full

# Of a packed, transposed A. An odd count of lines spreads a column of them over all the cache's sets.
_PITCH = (ceil_div(ceil_div(TUNING.mc, NR) * NR, LINE) | 1) * LINE
# Scratch memory, in order: a tile of C, a panel of B, a block of A, and a dropout hash for each of its rows.
_B_PANEL = max(MR * NR, SPARE)  # packing B borrows the tile's
A_BLOCK = _B_PANEL + TUNING.kc * NR
HASHES = A_BLOCK + TUNING.kc * _PITCH
SCRATCH = HASHES + TUNING.mc + LINE
_PACKED_ROWS, _PACKED_COLUMNS = PACKED_UNROLL * MR, 384  # the least block that repays packing A


class Blocks(NamedTuple):
    rows: int
    columns: int
    kc: int
    across: int  # blocks side by side
    total: int  # blocks in all
    splits: int  # split-K: above 1, each KC block of each block is a task, with a partial sum of its own


class GemmJob(NamedTuple):
    a: Floats  # [rows, k], or [k, rows] if transposed
    transposed: bool
    b: B
    out: Floats  # [splits, rows, columns]
    bias: Floats
    addend: Floats  # like `out`, and perhaps `out` itself; joins the sums before the epilogue
    a_sums: Floats  # [splits, rows]: if transposed, A's sums over k are added to it, for a bias's gradient
    rows: int
    columns: int
    k: int
    blocks: Blocks
    has_epilogue: bool
    epilogue: EpilogueJob

    def flop(self) -> float:
        return 2 * self.rows * self.columns * self.k


class Block(NamedTuple):
    """A task's rows and columns of C, and its range of k."""

    top: int
    bottom: int
    left: int
    right: int
    begin: int
    end: int
    split: int


class Output(NamedTuple):
    """What becomes of one KC block's sums."""

    c: Floats
    has_bias: bool  # in the first
    addend: Floats  # the sums so far, or in the first the job's
    has_epilogue: bool  # in the last


@inline
def block_of(job: GemmJob, task: int) -> Block:
    blocks = job.blocks
    split, block = divmod(task, blocks.total)
    top, left = block // blocks.across * blocks.rows, block % blocks.across * blocks.columns
    bottom, right = min(top + blocks.rows, job.rows), min(left + blocks.columns, job.columns)
    begin = split * blocks.kc
    return Block(
        top, bottom, left, right, begin, job.k if blocks.splits == 1 else min(job.k, begin + blocks.kc), split
    )


@inline
def output_of(job: GemmJob, c: Floats, begin: int, start: int, kc: int) -> Output:
    """For the KC block at `start`, in a task whose first is at `begin`."""
    is_last = (start + kc == job.k) & (job.has_epilogue != 0)
    return Output(c, start == 0, c if start > begin else job.addend, is_last)


@inline
def bias_at(job: GemmJob, column: int, wanted: bool) -> Tile:
    return (
        load_part(job.bias + column, ROW, job.columns - column) if bool(job.bias) & wanted else full(0.0, ROW)
    )


@inline
def next_panel_at(block: Block, column: int, start: int, kc: int) -> tuple[int, int]:
    """The column and the start in k of the panel that a task takes after this one."""
    return (column + NR, start) if column + NR < block.right else (block.left, start + kc)


@inline
def _prefetch_any(buffer: Floats, at: int, shape: TileType, stride: int) -> None:
    if buffer:
        prefetch(buffer + at, shape, stride)


@inline
def prefetch_output(job: GemmJob, output: Output, at: int, shape: TileType) -> None:
    """Fetch all that writing these results will touch."""
    prefetch(output.c + at, shape, job.columns)
    _prefetch_any(job.addend, at, shape, job.columns)
    if output.has_epilogue:
        _prefetch_any(job.epilogue.saved, at, shape, job.columns)
        _prefetch_any(job.epilogue.slope_at, at, shape, job.columns)
        _prefetch_any(job.epilogue.residual, at, shape, job.columns)


@subroutine
def write_rows(
    job: GemmJob, sums: Floats, output: Output, row: int, rows: int, column: int, hashes: Bits
) -> None:
    """Finish a tile a row at a time, since an activation needs registers that a whole tile would fill."""
    count = job.columns - column
    for i in range(rows):
        at = (row + i) * job.columns + column
        z = load(sums + i * NR, ROW)
        if output.addend:
            z += load_part(output.addend + at, ROW, count)
        if output.has_epilogue:
            z = finish(job.epilogue, z, at, column, count, hashes[i])
        store_part(output.c + at, z, count)


@subroutine
def add_a_sums(job: GemmJob, block: Block, start: int, kc: int) -> None:
    for row in range(block.top, block.bottom, NR):
        sums, total, count = full(0.0, ROW), job.a_sums + (block.split * job.rows + row), block.bottom - row
        for p in range(start, start + kc):
            sums += load_part(job.a + (p * job.rows + row), ROW, count)
        store_part(total, load_part(total, ROW, count) + sums, count)


@inline
def _packs_a(job: GemmJob, example: Words) -> bool:
    is_large = job.blocks.columns >= _PACKED_COLUMNS and job.blocks.rows >= _PACKED_ROWS
    return TUNING.packs_a and per_word(example) == 1 and (is_large or job.transposed != 0)


@inline
def _whole_tile(
    job: GemmJob, bias: Tile, words: int, a: Strided, b: Words, next_b: Prefetch, output: Output, at: int
) -> Tile:
    """The sums for MR rows. Meanwhile it prefetches their places in C, the next rows of A, and some of B."""
    sums = full(bias, TILE)
    if _packs_a(job, b):
        unrolled = words // PACKED_UNROLL * PACKED_UNROLL
        prefetch_output(job, output, at, TILE)
        sums = packed_microkernel(sums, unrolled, a.corner, b, next_b)
    else:
        unrolled, part = words // UNROLL * UNROLL, round_up(words, MR * UNROLL) // MR
        # The processor prefetches rows that are longer than the KC block by itself.
        next_a = Prefetch(a.corner + MR * a.row_stride, MR if a.row_stride == words else 0)
        for i in range(MR):  # C is fetched a row at a time, or a wide tile's burst would stall
            prefetch_output(job, output, at + i * job.columns, ROW)
            p, end = i * part, min(unrolled, (i + 1) * part)
            if job.transposed:  # constant strides spare the loop a third of its other instructions
                sums = microkernel(
                    sums, TILE, p, end, Strided(a.corner, 1, _PITCH), b, Prefetch(a.corner, 0), next_b
                )
            else:
                sums = microkernel(sums, TILE, p, end, Strided(a.corner, a.row_stride, 1), b, next_a, next_b)
    for p in range(unrolled, words):
        sums = rank_one_update(sums, TILE, p, a, b)
    return sums


@inline
def _edge_tile(bias: Tile, words: int, a: Strided, rows: int, b: Words) -> Tile:
    """The sums for one row or two. A lone row is read twice."""
    sums, edge = full(bias, TWO_ROWS), Strided(a.corner, a.row_stride * (rows - 1), a.k_stride)
    for p in range(words):
        sums = rank_one_update(sums, TWO_ROWS, p, edge, b)
    return sums


@subroutine
def _multiply_panel(
    job: GemmJob,
    block: Block,
    column: int,
    words: int,
    a: Strided,
    b: Words,
    next_b: NextPanel,
    output: Output,
    scratch: Floats,
) -> None:
    """The innermost of the three loops: the block's rows of A times the panel of B at `column`."""
    is_packed, bias = _packs_a(job, b), bias_at(job, column, output.has_bias)
    is_plain = (not output.has_epilogue) & (column + NR <= job.columns)
    row, tile, corner = block.top, 0, a.corner
    while row < block.bottom:
        at, own = row * job.columns + column, Strided(corner, a.row_stride, a.k_stride)
        rows = MR if row + MR <= block.bottom else min(2, block.bottom - row)
        if rows == MR:
            fetched = prefetch_for(tile, next_b, scratch)
            sums = _whole_tile(job, bias, words, own, b, fetched, output, at)
            if not is_plain:
                store(scratch, sums, NR)
            elif output.addend:
                store(output.c + at, sums + load(output.addend + at, TILE, job.columns), job.columns)
            else:
                store(output.c + at, sums, job.columns)
        else:
            store(scratch, _edge_tile(bias, words, own, rows, b), NR)
        if rows < MR or not is_plain:
            write_rows(job, scratch, output, row, rows, column, as_bits(scratch + (HASHES + row - block.top)))
        corner += panel_pitch(words) if is_packed & (rows == MR) else rows * a.row_stride
        row += rows
        tile += 1


@inline
def _block_of_a(job: GemmJob, block: Block, start: int, kc: int, scratch: Floats, spare: Words) -> Strided:
    """The task's rows over one KC block: where they lie, or packed into scratch memory."""
    rows = block.bottom - block.top
    if job.transposed and _packs_a(job, spare):
        pack_transposed_a_panels(
            scratch + A_BLOCK, job.a + (start * job.rows + block.top), job.rows, rows, kc
        )
        return Strided(spare + A_BLOCK, 1, MR)
    if job.transposed:
        pack_down(spare + A_BLOCK, _PITCH, job.a + (start * job.rows + block.top), job.rows, kc, rows)
        return Strided(spare + A_BLOCK, 1, _PITCH)
    source = job.a + (block.top * job.k + start)
    if _packs_a(job, spare):
        pack_a_panels(scratch + A_BLOCK, source, job.k, rows, kc, scratch)
        return Strided(spare + A_BLOCK, 1, MR)
    corner, stride = pack_across(spare + A_BLOCK, source, job.k, rows, kc)
    return Strided(corner, stride, 1)


@inline
def _gemm(job: GemmJob, task: int, scratch: Floats, spare: Words) -> None:
    """`spare` is `scratch` again, as a pointer to the operands' type."""
    block, columns, packing = block_of(job, task), job.columns, per_word(spare)
    c, unroll = job.out + block.split * job.rows * columns, PACKED_UNROLL if _packs_a(job, spare) else UNROLL
    hash_rows(job.epilogue.dropout, block.top, block.bottom - block.top, 0, as_bits(scratch + HASHES))
    for start in range(block.begin, block.end, job.blocks.kc):
        kc = min(job.blocks.kc, block.end - start)
        a = _block_of_a(job, block, start, kc, scratch, spare)
        output = output_of(job, c, block.begin, start, kc)
        if bool(job.a_sums) & (block.left == 0):
            add_a_sums(job, block, start, kc)
        for column in range(block.left, block.right, NR):
            next_column, next_start = next_panel_at(block, column, start, kc)
            if (job.b.layout == PANELS) & (job.b.per_word == packing):
                b = same_kind(b_at(job.b, column, start), spare)
            else:
                b = spare + _B_PANEL
                pack_b(job.b, b, column, start, kc, scratch)
            next_b = next_panel(job.b, next_column, next_start, kc, packing, unroll)
            _multiply_panel(job, block, column, (kc + packing - 1) // packing, a, b, next_b, output, scratch)


@Kernel
def gemm_float32(job: GemmJob, task: int, scratch: Floats) -> None:
    _gemm(job, task, scratch, scratch)


@Kernel
def gemm_bfloat16(job: GemmJob, task: int, scratch: Floats) -> None:
    _gemm(job, task, scratch, as_pairs(scratch))
