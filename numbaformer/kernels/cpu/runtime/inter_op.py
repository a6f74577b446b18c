"""Inter-op parallelism: each thread takes a batch, so one's Python overlaps another's kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any

from numbaformer.kernels.cpu.runtime.launch import THREADS, LaunchContext

_MOST_THREADS = 4  # a small model's Python is a fifth of its time, so more would queue for the interpreter


def for_each_batch(work: Callable[[Any], None], batches: Sequence[Any]) -> None:
    """`work` on each batch, in any order. The last to finish has all the threads once it is alone."""
    threads, unfinished, stopped = THREADS.size, len(batches), False
    if THREADS.listeners or not 1 < threads <= min(_MOST_THREADS, unfinished):
        for batch in batches:
            work(batch)
        return

    def own_context() -> None:
        own = LaunchContext(1)

        def context() -> LaunchContext:
            if stopped:
                raise CancelledError
            return own if unfinished > 1 else THREADS.shared

        THREADS.caller.context = context

    pool = ThreadPoolExecutor(threads, initializer=own_context)
    try:
        for future in as_completed([pool.submit(work, batch) for batch in batches]):
            future.result()
            unfinished -= 1
    finally:
        stopped = True  # after an error or Ctrl-C, each thread ends at its next launch
        pool.shutdown(cancel_futures=True)
