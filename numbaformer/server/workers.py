"""The threads that run the model, so that the event loop never does."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from numbaformer.inference.request import Request
from numbaformer.inference.scheduler import Scheduler
from numbaformer.server.cancellation import Cancellable
from numbaformer.tasks.base import Engine

Result = TypeVar("Result")
Work: TypeAlias = Callable[[Engine, list[Any], list[int]], Any]
"""From items and their line numbers to a result for each."""

_MERGED_TEXTS, _MERGED_CHARACTERS = 256, 1 << 18  # jobs that share their batches are tokenised together
_BYTES_A_CHARACTER = 32
_PART_CHARACTERS = 1 << 19
_FEW_TEXTS, _FEW_CHARACTERS = 2, 1000


def is_small(texts: list[Any]) -> bool:
    return len(texts) <= _FEW_TEXTS and sum(len(str(text)) for text in texts) <= _FEW_CHARACTERS


async def beside_loop(is_quick: bool, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it on a thread, so that other clients do not wait. A small request's work takes less than that."""
    return function(*arguments) if is_quick else await asyncio.to_thread(function, *arguments)


def in_parts(texts: list[str], extra: int = 0) -> Iterator[list[str]]:
    """A large request as several jobs, which bounds its memory and lets other clients take turns with it.

    Each text is read with `extra` more characters. No texts make one empty part.
    """
    part, characters = list[str](), 0
    for text in texts:
        if part and characters + len(text) + extra > _PART_CHARACTERS:
            yield part
            part, characters = [], 0
        part.append(text)
        characters += len(text) + extra
    yield part


class Worker:
    """Calls `step` for as long as there is work, and sleeps until `wake` when there is none."""

    def __init__(self, has_work: Callable[[], bool], step: Callable[[], None]) -> None:
        self._has_work, self._step, self._is_closed = has_work, step, False
        self._woken, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed:
            self._woken.wait()
            self._woken.clear()
            while self._has_work():
                self._step()


class Stepper(Worker):
    """Loops over the scheduler's step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._listeners: dict[Request, Callable[[], None]] = {}
        super().__init__(lambda: scheduler.is_busy, self._step_once)

    def submit(self, request: Request, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called whenever the request gains a token or finishes."""
        self._listeners[request] = on_progress
        self.scheduler.waiting.append(request)
        self.wake()

    def _step_once(self) -> None:
        try:
            requests = self.scheduler.step()
        except Exception as error:
            requests = self.scheduler.abort(error)
        for request in requests:
            on_progress = self._listeners.pop(request) if request.finish_reason else self._listeners[request]
            on_progress()


class _Job(NamedTuple):
    kind: Hashable  # jobs of one kind have the same `work`
    work: Work
    items: list[Any]
    characters: int
    future: Future[list[Any]]  # it is never marked as running, so that it can be cancelled at any time


class Batcher(Worker):
    """Runs whole jobs. Those of one kind that have gathered while it was busy share their batches.

    A job whose caller is cancelled stops before the model's next pass.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._jobs = engine, deque[_Job]()
        super().__init__(lambda: bool(self._jobs), self._run_next)

    async def map(self, kind: Hashable, work: Work, items: list[Any]) -> list[Any]:
        job = _Job(kind, work, items, sum(map(_size, items)), Future())
        self._jobs.append(job)
        self.wake()
        return await asyncio.wrap_future(job.future)

    async def call(self, function: Callable[[Engine], Any]) -> Any:
        [result] = await self.map(object(), lambda engine, *_: [function(engine)], [None])
        return result

    def _run_next(self) -> None:
        jobs = [self._jobs.popleft()]
        while self._jobs and _may_merge([*jobs, self._jobs[0]]):
            jobs.append(self._jobs.popleft())
        jobs = [job for job in jobs if not job.future.cancelled()]
        if len(jobs) > 1:
            with suppress(Exception):  # each is then run by itself, so that one fails or stops alone
                self._run_together(jobs)
        for job in jobs:
            try:
                if not job.future.done():
                    self._run_together([job])
            except Exception as error:
                with suppress(InvalidStateError):  # its client has left
                    job.future.set_exception(error)

    def _run_together(self, jobs: list[_Job]) -> None:
        """Each job's items are numbered from 1, since a sample depends on its line's number."""
        engine: Any = Cancellable(self._engine, lambda: any(job.future.cancelled() for job in jobs))
        items = [item for job in jobs for item in job.items]
        lines = [line for job in jobs for line in range(1, len(job.items) + 1)]
        results = iter(jobs[0].work(engine, items, lines))
        for job in jobs:
            own = [next(results) for _ in job.items]
            with suppress(InvalidStateError):
                job.future.set_result(own)


def _size(item: Any) -> int:
    """In characters. A file's bytes count for less, since files are decoded one by one."""
    return len(item) // _BYTES_A_CHARACTER if isinstance(item, bytes) else len(str(item))


def _may_merge(jobs: list[_Job]) -> bool:
    return (
        jobs[-1].kind == jobs[0].kind
        and sum(len(job.items) for job in jobs) <= _MERGED_TEXTS
        and sum(job.characters for job in jobs) <= _MERGED_CHARACTERS
    )
