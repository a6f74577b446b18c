"""The multiply for fewer rows than a tile has, as in decoding, where the cost is that of reading the weights.

A core reads memory faster from four places in turn than from one. So a task's panels are cut into four
streams, and a row meets a panel of each at once. Every sum has the same terms and order as in `multiply`.
"""

from numbaformer.kernels.cpu.bfloat16 import accumulate, as_pairs, per_word, same_kind
from numbaformer.kernels.cpu.epilogue import hash_rows
from numbaformer.kernels.cpu.jit import inline
from numbaformer.kernels.cpu.launch import Kernel, pieces
from numbaformer.kernels.cpu.moves import round_up
from numbaformer.kernels.cpu.multiply import HASHES, LEFT, MultiplyJob, bias_at, results_of, write_rows
from numbaformer.kernels.cpu.operands import Words, pack_across
from numbaformer.kernels.cpu.pointer import Floats, as_bits, load, load_column, prefetch_near, store
from numbaformer.kernels.cpu.target import COLUMNS, TUNING
from numbaformer.kernels.cpu.tile import ROW, TileType

STREAMS = 4
STREAMED = TileType(STREAMS, COLUMNS)  # one row's sums, for a panel of each stream
SUMS = STREAMS * COLUMNS
# Steps that one row takes before the next, so that the reading never rests for long.
_STEPS = TUNING.streams_ahead // COLUMNS or 16
_THREAD_WORDS = 1 << 15  # of weights, that are worth waking a thread for
_TASK_WORDS = 1 << 20


def task_columns(columns: int, words: int, threads: int) -> int:
    """Whole panels, in as many tasks for one thread as for another."""
    threads = max(1, min(threads, columns * words // _THREAD_WORDS))
    tasks = pieces(columns * words, _TASK_WORDS * threads) * threads
    return pieces(pieces(columns, tasks), COLUMNS) * COLUMNS


@inline
def stream_width(columns: int) -> int:
    return round_up(columns, SUMS) // STREAMS


@inline
def panels_at(column: int, width: int, end: int, words: int) -> tuple[int, int, int, int]:
    """Where each stream's panel starts, when the first is at `column`. Past the `end`, the last repeats."""
    first, apart, last = column * words, width * words, (end - 1) // COLUMNS * COLUMNS * words
    return first, min(first + apart, last), min(first + 2 * apart, last), min(first + 3 * apart, last)


@inline
def fetch_ahead(place: Words, offsets: tuple[int, int, int, int]) -> None:
    """The rows take turns over the same weights, so `place` should move on by 1 / rows of a step at each."""
    if TUNING.streams_ahead:
        prefetch_near(place + TUNING.streams_ahead, STREAMED, offsets)


@inline
def _multiply_streams(job: MultiplyJob, task: int, scratch: Floats, spare: Words) -> None:
    first, step, hashes = task * job.blocks.columns, per_word(spare), as_bits(scratch + HASHES)
    end = min(first + job.blocks.columns, job.columns)
    width, pace = stream_width(end - first), COLUMNS // job.rows
    hash_rows(job.epilogue.dropout, 0, job.rows, 0, hashes)
    for column in range(first, first + width, COLUMNS):
        at = panels_at(column, width, end, (job.depth + step - 1) // step)
        for start in range(0, job.depth, job.blocks.depth):
            depth = min(job.blocks.depth, job.depth - start)
            left, stride = pack_across(spare + LEFT, job.left + start, job.depth, job.rows, depth)
            panels, words = same_kind(job.right, spare) + start // step * COLUMNS, (depth + step - 1) // step
            for i in range(job.rows * STREAMS):
                store(scratch + i * COLUMNS, bias_at(job, column + i % STREAMS * width, start == 0))
            for begin in range(0, words, _STEPS):
                coming = panels + begin * COLUMNS
                for row in range(job.rows):
                    sums = load(scratch + row * SUMS, STREAMED, COLUMNS)
                    for k in range(begin, min(begin + _STEPS, words)):
                        x = load_column(left + (row * stride + k), ROW, 0)
                        sums = accumulate(x, load(panels + k * COLUMNS, STREAMED, at), sums)
                        fetch_ahead(coming, at)
                        coming += pace
                    store(scratch + row * SUMS, sums, COLUMNS)
            results = results_of(job, job.out, 0, start, depth)
            for row in range(job.rows):
                for i, own in enumerate(range(column, end, width)):
                    write_rows(job, scratch + (row * SUMS + i * COLUMNS), results, row, 1, own, hashes + row)


@Kernel
def stream_floats(job: MultiplyJob, task: int, scratch: Floats) -> None:
    _multiply_streams(job, task, scratch, scratch)


@Kernel
def stream_pairs(job: MultiplyJob, task: int, scratch: Floats) -> None:
    _multiply_streams(job, task, scratch, as_pairs(scratch))
