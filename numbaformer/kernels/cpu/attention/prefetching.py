"""Prefetching for attention, whose rows of a head lie too far apart for the hardware to follow.

While the heads of a short sequence are worked on, the whole of the next sequence is fetched. In a long one,
each block of queries fetches a few rows of what its own sequence needs next.
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.attention.blocks import KEYS, QUERIES, AttentionJob
from numbaformer.kernels.cpu.simd.blocks import Matrix, corner
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import CACHE_LINE, LINE, Integers, prefetch

SHORT = 96  # rows. Two such sequences, with all their heads, about fill L2


class Span(NamedTuple):
    row: int
    rows: int


NO_ROWS = Span(0, 0)


@inline
def next_span(job: AttentionJob, spans: Integers, sequence: int) -> Span:
    """The rows of the next sequence, if it is short."""
    if sequence + 1 == job.sequences or spans[2 * sequence + 3] > SHORT:
        return NO_ROWS
    return Span(spans[2 * sequence + 2], spans[2 * sequence + 3])


@inline
def prefetch_share(source: Matrix, span: Span, column: int, size: int) -> None:
    """Fetch as large a share of a span's rows as these columns have.

    Memory is quickest when read in order. So the share is one stretch, and all the heads together fetch all.
    """
    first = source.data + (span.row * source.stride + (source.start + column) * span.rows)
    for i in range(0, size * span.rows, LINE):
        prefetch(first + i, CACHE_LINE)


@subroutine
def prefetch_block(source: Matrix, row: int, column: int, size: int) -> None:
    """Fetch as many rows of a head as a block has queries."""
    first = corner(source, row, column)
    for i in range(QUERIES):
        for j in range(0, size, LINE):
            prefetch(first + (i * source.stride + j), CACHE_LINE)


@inline
def next_keys_of(start: int, end: int, column: int, size: int) -> tuple[int, int]:
    """The key and the column at which the next block of keys starts. After the last comes the next head."""
    return (start + KEYS, column) if start + KEYS < end else (0, column + size)
