"""GEMM's B: the three ways in which it may lie, and how a panel of it reaches the microkernel."""

from typing import NamedTuple

from numbaformer.kernels.cpu.gemm.microkernel import FETCHED, Prefetch
from numbaformer.kernels.cpu.gemm.packing import Words, pack_down, widen_down
from numbaformer.kernels.cpu.simd.bfloat16 import per_word, same_kind
from numbaformer.kernels.cpu.simd.blocks import ONE, copy_transposed, round_up
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import Floats
from numbaformer.kernels.cpu.simd.target import LANES, NR
from numbaformer.kernels.cpu.simd.tile import ROW, VECTOR

# A frozen weight may exist only as the forward pass's panels, which backward are those of Bᵀ.
ROWS, PANELS, TRANSPOSED_PANELS = range(3)
SPARE = (NR + 2 * LANES) * NR  # what `pack_b` needs


class B(NamedTuple):
    data: Floats  # [k, columns], or panels
    columns: int
    layout: int = ROWS
    words: int = 0  # down one panel
    per_word: int = 1  # 2 in panels of bfloat16


class NextPanel(NamedTuple):
    """The panel of B that will be wanted next, perhaps not yet packed, as strips to prefetch.

    Each turn of the microkernel's loop moves `width` elements along a strip. Several tiles share them.
    """

    start: Floats
    strips: int
    strip_stride: int
    width: int
    word_stride: int


@inline
def b_at(b: B, column: int, step: int) -> Floats:
    """Where the element for this column and this step of k lies."""
    if b.layout == ROWS:
        return b.data + (step * b.columns + column)
    across, down = (column, step) if b.layout == PANELS else (step, column)
    return b.data + ((across // NR * b.words + (down >> (b.per_word - 1))) * NR + across % NR)


@subroutine
def pack_b(b: B, target: Words, column: int, start: int, kc: int, spare: Floats) -> None:
    """Make a panel, from a form that the microkernel cannot read."""
    count, turned = min(NR, b.columns - column), spare + NR * NR
    if b.layout == ROWS:
        pack_down(target, NR, b_at(b, column, start), b.columns, kc, count)
    elif b.layout == PANELS:
        widen_down(same_kind(target, spare), b_at(b, column, start), kc, ROW)
    else:
        for p in range(0, kc, LANES):
            source = b_at(b, column, start + p)
            if b.per_word == 2:
                widen_down(spare, source, count, VECTOR)
                source = spare
            copy_transposed(source, NR, count, LANES, ONE, turned, NR, turned + LANES * NR)
            pack_down(target + p // per_word(target) * NR, NR, turned, NR, min(LANES, kc - p), count)


@inline
def next_panel(b: B, column: int, start: int, kc: int, packing: int, unroll: int) -> NextPanel:
    """For a microkernel whose words hold `packing` steps of k, and whose loop takes `unroll` words a turn."""
    corner = b_at(b, column, start)
    if b.layout == ROWS:
        return NextPanel(corner, unroll * packing, b.columns, NR, packing * b.columns)
    if b.layout == PANELS:
        stride = NR * packing // b.per_word
        return NextPanel(corner, 1, 0, unroll * stride, stride)
    width = round_up(NR * NR // b.per_word * packing * unroll, kc * FETCHED) // kc
    return NextPanel(corner, round_up(kc, NR) // NR, b.words * NR, width, width // unroll)


@inline
def prefetch_for(tile: int, panel: NextPanel, idle: Floats) -> Prefetch:
    """The first few tiles each fetch a column of cache lines of the next panel."""
    strip, line = divmod(tile * FETCHED, panel.width)
    if strip >= panel.strips:
        return Prefetch(idle, 0)
    return Prefetch(panel.start + (strip * panel.strip_stride + line), panel.word_stride)
