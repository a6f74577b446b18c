"""Batches side by side, a thread each: one's Python overlaps another's kernels, and no thread waits."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any

from numbaformer.kernels.cpu.launch import TEAM, Desk

_MOST_THREADS = 4  # a small model's Python is a fifth of its time, so more would queue for the interpreter


def each_apart(work: Callable[[Any], None], batches: Sequence[Any]) -> None:
    """`work` on each batch, in any order. The last to finish has the whole team once it is alone."""
    threads, unfinished, stopped = TEAM.size, len(batches), False
    if TEAM.listeners or not 1 < threads <= min(_MOST_THREADS, unfinished):
        for batch in batches:
            work(batch)
        return

    def take_a_desk() -> None:
        own = Desk(1)

        def desk() -> Desk:
            if stopped:
                raise CancelledError
            return own if unfinished > 1 else TEAM.shared

        TEAM.seat.desk = desk

    pool = ThreadPoolExecutor(threads, initializer=take_a_desk)
    try:
        for future in as_completed([pool.submit(work, batch) for batch in batches]):
            future.result()
            unfinished -= 1
    finally:
        stopped = True  # after an error or Ctrl-C, each thread ends at its next launch
        pool.shutdown(cancel_futures=True)
