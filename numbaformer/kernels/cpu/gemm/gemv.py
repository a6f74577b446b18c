"""GEMV, or a GEMM with only a few rows, as in decoding. Its cost is that of reading the weights.

A core reads memory faster from several places in turn than from one, so a row meets several panels of B at
once, from sequential streams. Every sum has the same terms and order as in `blocked`.
"""

from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.gemm.blocked import A_BLOCK, HASHES, GemmJob, bias_at, output_of, write_rows
from numbaformer.kernels.cpu.gemm.packing import Words, pack_across
from numbaformer.kernels.cpu.runtime.launch import Kernel, ceil_div
from numbaformer.kernels.cpu.simd.bfloat16 import accumulate, as_pairs, per_word, same_kind, widened
from numbaformer.kernels.cpu.simd.blocks import round_up
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import Floats, as_bits, load, load_column, prefetch_near, store
from numbaformer.kernels.cpu.simd.target import NR, TUNING
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType

STREAMS = TUNING.gemv_streams
STREAMED = TileType(STREAMS, NR)  # one row's sums, for a panel of each stream
SUMS = STREAMS * NR
# Steps that one row takes before the next, so that the reading never rests for long.
_STEPS = TUNING.gemv_prefetch // NR or 16
_THREAD_WORDS = 1 << 15  # of weights, that are worth waking a thread for
_TASK_WORDS = 1 << 20


def task_columns(columns: int, words: int, threads: int) -> int:
    """Whole panels, in as many tasks for one thread as for another."""
    threads = max(1, min(threads, columns * words // _THREAD_WORDS))
    tasks = ceil_div(columns * words, _TASK_WORDS * threads) * threads
    return ceil_div(ceil_div(columns, tasks), NR) * NR


@inline
def stream_width(columns: int) -> int:
    return round_up(columns, SUMS) // STREAMS


@inline
def panels_at(column: int, width: int, end: int, words: int) -> tuple[int, int, int, int]:
    """Where each stream's panel starts, when the first is at `column`. Past the `end`, the last repeats."""
    first, gap, last = column * words, width * words, (end - 1) // NR * NR * words
    return first, min(first + gap, last), min(first + 2 * gap, last), min(first + 3 * gap, last)


@inline
def fetch_ahead(place: Words, offsets: tuple[int, int, int, int]) -> None:
    """Every row passes over the same weights, so each pass prefetches only 1 / rows of what comes next."""
    if TUNING.gemv_prefetch:
        prefetch_near(place + TUNING.gemv_prefetch, STREAMED, offsets)


@inline
def _add_widened(x: Floats, pairs: Tile, sums: Tile) -> Tile:
    sums = accumulate(load_column(x, ROW, 0), widened(pairs, 0), sums)
    return accumulate(load_column(x + 1, ROW, 0), widened(pairs, 1), sums)


@inline
def _gemv(job: GemmJob, task: int, scratch: Floats, spare: Words, widens: bool) -> None:
    first, step, hashes = task * job.blocks.columns, per_word(spare) + widens, as_bits(scratch + HASHES)
    end = min(first + job.blocks.columns, job.columns)
    width, pace = stream_width(end - first), NR // job.rows
    hash_rows(job.epilogue.dropout, 0, job.rows, 0, hashes)
    for column in range(first, first + width, NR):
        at = panels_at(column, width, end, (job.k + step - 1) // step)
        for start in range(0, job.k, job.blocks.kc):
            kc = min(job.blocks.kc, job.k - start)
            a, stride = pack_across(spare + A_BLOCK, job.a + start, job.k, job.rows, kc)
            panels, words = same_kind(job.b.data, spare) + start // step * NR, (kc + step - 1) // step
            for i in range(job.rows * STREAMS):
                store(scratch + i * NR, bias_at(job, column + i % STREAMS * width, start == 0))
            for begin in range(0, words, _STEPS):
                coming = panels + begin * NR
                for row in range(job.rows):
                    x, sums = a + row * stride, load(scratch + row * SUMS, STREAMED, NR)
                    for p in range(begin, min(begin + _STEPS, words)):
                        weights = load(panels + p * NR, STREAMED, at)
                        if widens:
                            sums = _add_widened(same_kind(x, scratch) + 2 * p, weights, sums)
                        else:
                            sums = accumulate(load_column(x + p, ROW, 0), weights, sums)
                        fetch_ahead(coming, at)
                        coming += pace
                    store(scratch + row * SUMS, sums, NR)
            output = output_of(job, job.out, 0, start, kc)
            for row in range(job.rows):
                for i, own in enumerate(range(column, end, width)):
                    write_rows(job, scratch + (row * SUMS + i * NR), output, row, 1, own, hashes + row)


@Kernel
def gemv_float32(job: GemmJob, task: int, scratch: Floats) -> None:
    _gemv(job, task, scratch, scratch, False)


@Kernel
def gemv_widened(job: GemmJob, task: int, scratch: Floats) -> None:
    """In float32, on panels of bfloat16. k is even."""
    _gemv(job, task, scratch, scratch, True)


@Kernel
def gemv_bfloat16(job: GemmJob, task: int, scratch: Floats) -> None:
    _gemv(job, task, scratch, as_pairs(scratch), False)
