"""The threads that run the model, so that the event loop never does."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from numbaformer.inference.scheduler import Request, Scheduler

_MERGED_TEXTS = 256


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


class Writer(Worker):
    """Drives the scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        super().__init__(lambda: scheduler.is_busy, scheduler.step)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)
        self.wake()


class _Job(NamedTuple):
    kind: Hashable  # jobs of one kind have the same `work`
    work: Callable[[list[Any], list[int]], Any]  # from items and their line numbers to a result for each
    items: list[Any]
    future: Future[list[Any]]


class Batcher(Worker):
    """Runs whole jobs. Those of one kind that have gathered while it was busy share their batches."""

    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        super().__init__(lambda: bool(self._jobs), self._run_next)

    async def map(
        self, kind: Hashable, work: Callable[[list[Any], list[int]], Any], items: list[Any]
    ) -> list[Any]:
        self._jobs.append(job := _Job(kind, work, items, Future()))
        self.wake()
        return await asyncio.wrap_future(job.future)

    async def call(self, function: Callable[[], Any]) -> Any:
        return (await self.map(object(), lambda *_: [function()], [None]))[0]

    def _run_next(self) -> None:
        jobs = [self._jobs.popleft()]
        while self._jobs and self._jobs[0].kind == jobs[0].kind:
            if sum(len(job.items) for job in (*jobs, self._jobs[0])) > _MERGED_TEXTS:
                break
            jobs.append(self._jobs.popleft())
        jobs = [job for job in jobs if job.future.set_running_or_notify_cancel()]
        if len(jobs) > 1:
            with suppress(Exception):  # each is then run by itself, so that a bad one fails alone
                return _run(jobs)
        for job in jobs:
            try:
                _run([job])
            except Exception as error:
                job.future.set_exception(error)


def _run(jobs: list[_Job]) -> None:
    """Each job's items are numbered from 1, since a sample depends on its line's number."""
    lines = [line for job in jobs for line in range(1, len(job.items) + 1)]
    results = iter(jobs[0].work([item for job in jobs for item in job.items], lines))
    for job in jobs:
        job.future.set_result([next(results) for _ in job.items])
