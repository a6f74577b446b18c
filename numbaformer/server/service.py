"""A pipeline with the threads that run it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.prefix_cache import PrefixCache
from numbaformer.inference.request import Request
from numbaformer.inference.runner import BatchRunner
from numbaformer.inference.scheduler import Budget, Scheduler
from numbaformer.inference.search import complete
from numbaformer.machine import memory_size
from numbaformer.notices import with_notices
from numbaformer.pipeline import Pipeline
from numbaformer.server.workers import Batcher, Stepper
from numbaformer.tasks.base import Engine
from numbaformer.tasks.common.files import FileTask
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.chat import Message
from numbaformer.text.stops import Stops

# Of the memory. With the kept prompts and its spare slots, the cache may be three times that.
_CACHE_SHARE = 12
_MOST_ROWS = 32  # texts that are generated at once


def notices_of(*results: Mapping[str, Any]) -> dict[str, Any]:
    """The field `notices`, with each of these results' notices once; or no field, if they have none."""
    return with_notices({}, (notice for result in results for notice in result.get("notices", ())))


class Prompt(NamedTuple):
    text: str | list[Message]
    request: Request
    stop: list[str]


class Answer:
    """The text that follows a prompt, which a worker generates and the event loop reads."""

    def __init__(self, task: ContinuingTask, prompt: Prompt, is_streamed: bool) -> None:
        self.request, self._task, self._text = prompt.request, task, prompt.text
        self._loop, self._pieces = asyncio.get_running_loop(), asyncio.Queue[str | BaseException | None]()
        self._detokenizer, self._stops = task.detokenizer(self.request), Stops(prompt.stop)
        self._held, self._is_streamed = "", is_streamed
        self._seen = 0  # of the request's tokens

    @property
    def finish_reason(self) -> str:
        """In OpenAI's words."""
        return "stop" if self.request.finish_reason in ("end", "stop") else "length"

    @cached_property
    def details(self) -> dict[str, Any]:
        """The field `notices`, if there are any. Ask only once the answer is finished."""
        return with_notices({}, self._task.notices(self._text, self.request))

    def cancel(self) -> None:
        self.request.is_cancelled = True

    async def __aiter__(self) -> AsyncIterator[str]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
            await asyncio.sleep(0)  # so that a disconnection is noticed, however many pieces are waiting

    def update(self) -> None:
        """Pass on what the request has gained. Its worker calls this after each step that it took part in."""
        request = self.request
        for token in request.answer[self._seen :]:
            self._seen += 1
            self._held += self._stops.add(self._detokenizer.add(token))
            if self._stops.is_reached:
                del request.tokens[self._seen :]  # beam search has gone on past the stop
                self.cancel()
                break
        if request.finish_reason:
            self._held += self._stops.add(self._detokenizer.rest()) + self._stops.rest()
            if self._stops.is_reached:
                request.finish_reason = "stop"
        if self._held and (self._is_streamed or request.finish_reason):
            self._send(self._held)
            self._held = ""
        if request.finish_reason:
            self._send(request.error)

    def _send(self, piece: str | BaseException | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)


class Service:
    def __init__(self, pipe: Pipeline, name: str, splits_long_inputs: bool = False) -> None:
        self.pipe, self.name, self.batcher = pipe, name, Batcher(pipe.engine)
        self.splits_long_inputs = splits_long_inputs  # of a request for embeddings
        self.stepper = Stepper(_scheduler(pipe.engine)) if isinstance(pipe.task, ContinuingTask) else None

    @property
    def takes_files(self) -> bool:
        return isinstance(self.pipe.task, FileTask)

    def generate(self, prompt: Prompt, is_streamed: bool, on_leaving: list[Callable[[], Any]]) -> Answer:
        assert isinstance(self.pipe.task, ContinuingTask)
        answer = Answer(self.pipe.task, prompt, is_streamed)
        on_leaving.append(answer.cancel)
        if self.stepper and prompt.request.rules.sampling.beams == 1:
            self.stepper.submit(prompt.request, answer.update)
        else:
            job = asyncio.ensure_future(self.batcher.call(partial(_search_beams, answer)))
            on_leaving.append(job.cancel)
        return answer

    def close(self) -> None:
        for worker in filter(None, (self.stepper, self.batcher)):
            worker.close()


def _scheduler(engine: Engine) -> Scheduler:
    """An export runs one text at a time. So does a model with a custom op that mixes tokens."""
    if isinstance(engine, NativeEngine):
        engine = NativeEngine(engine.model.replica(), engine.precision)
        decoder, config = Decoder(engine.model, engine.precision), engine.model.config
        decoder.cache.free(decoder.admit([[0, 0]])[0])  # which makes the cache's layers
        if not decoder.cache.host_layers:
            width = max(2 * config.key_width, config.ffn_width if config.recurrence else 0)
            token_bytes = 4 * max(1, config.decoder_layers) * width
            tokens = min(_MOST_ROWS * config.max_length, memory_size() // _CACHE_SHARE // token_bytes)
            runner = ContinuousRunner(decoder, PrefixCache(decoder.cache, tokens // 2))
            return Scheduler(runner, Budget(_MOST_ROWS, tokens), is_interactive=True)
    return Scheduler(BatchRunner(engine), Budget(rows=1))


def _search_beams(answer: Answer, engine: Engine) -> None:
    """Beam search knows its first token only at its end, so it is one job of the batcher's."""
    try:
        complete(engine, [answer.request])
    except Exception as error:
        answer.request.finish_reason, answer.request.error = "error", error
    answer.request.finish_reason = answer.request.finish_reason or "length"
    answer.update()
