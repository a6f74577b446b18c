"""A pipeline with the threads that run it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from numbaformer.inference import search
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scheduler import MOST_ROWS, Request, Scheduler
from numbaformer.machine import memory_size
from numbaformer.notices import with_notices
from numbaformer.pipeline import Pipeline
from numbaformer.server.workers import Batcher, Writer
from numbaformer.tasks.base import Engine
from numbaformer.tasks.lm import CausalLM
from numbaformer.tasks.writing import was_cut
from numbaformer.text.chat import Message
from numbaformer.text.stops import Stops
from numbaformer.text.tokenizer import Detokenizer

# Of the memory. With the kept prompts and its spare slots, the cache may be three times that.
_CACHE_SHARE = 12


def notices_of(*results: Mapping[str, Any]) -> dict[str, Any]:
    """The field `notices`, with each of these results' notices once; or no field, if they have none."""
    return with_notices({}, (notice for result in results for notice in result.get("notices", ())))


class Prompt(NamedTuple):
    text: str | list[Message]
    ids: list[int]
    limit: int
    strategy: SamplingParameters
    stop: list[str]
    boundaries: Sequence[int] = ()  # between a chat's messages


class Answer:
    """The text that follows a prompt, which a worker writes and the event loop reads."""

    def __init__(self, task: CausalLM, prompt: Prompt, is_streamed: bool) -> None:
        self._loop, self._pieces = asyncio.get_running_loop(), asyncio.Queue[str | BaseException | None]()
        self._detokenizer, self._stops = Detokenizer(task.tokenizer, prompt.ids), Stops(prompt.stop)
        self._held, self._is_streamed = "", is_streamed
        self.written, self.finish_reason = 0, "length"
        self.request = Request(
            prompt.ids,
            prompt.limit,
            self._on_token,
            self._on_end,
            task.ends,
            prompt.strategy,
            task.rules,
            prompt.boundaries,
        )
        self._task, self._prompt = task, prompt

    @cached_property
    def details(self) -> dict[str, Any]:
        """The field `notices`, if there are any. Ask only once the answer is finished."""
        task, prompt, ended = self._task, self._prompt, self.finish_reason == "stop"
        is_cut = not self._stops.is_reached and was_cut(self.written, ended, prompt.limit, task.rules)
        return with_notices({}, task.notices(prompt.text, prompt.ids, self.written, is_cut))

    def cancel(self) -> None:
        self.request.is_cancelled = True

    async def __aiter__(self) -> AsyncIterator[str]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
            await asyncio.sleep(0)  # so that a disconnection is noticed, however many pieces are waiting

    def _on_token(self, token: int) -> bool:
        self.written += 1
        if token in self.request.ends:
            self.finish_reason = "stop"
        else:
            self._held += self._stops.add(self._detokenizer.add(token))
        if self._is_streamed:
            self._send_held()
        return not self._stops.is_reached and not self.request.is_cancelled

    def _on_end(self, error: BaseException | None) -> None:
        self._held += self._stops.add(self._detokenizer.rest()) + self._stops.rest()
        if self._stops.is_reached:
            self.finish_reason = "stop"
        self._send_held()
        self._send(error)

    def _send_held(self) -> None:
        if self._held:
            self._send(self._held)
        self._held = ""

    def _send(self, piece: str | BaseException | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)


class Service:
    def __init__(self, pipe: Pipeline, name: str) -> None:
        self.pipe, self.name, self.batcher = pipe, name, Batcher(pipe.engine)
        self.writer: Writer | None = None
        if isinstance(pipe.task, CausalLM) and isinstance(engine := pipe.engine, NativeEngine):
            config = engine.model.config
            each_token = (
                4
                * max(1, config.decoder_layers)
                * max(2 * config.key_width, config.ffn_width * bool(config.recurrence))
            )
            budget = min(MOST_ROWS * config.max_length, memory_size() // _CACHE_SHARE // each_token)
            scheduler = Scheduler(Decoder(engine.model.replica(), engine.precision), budget)
            self.writer = None if scheduler.cache.host_layers else Writer(scheduler)

    def write(self, prompt: Prompt, is_streamed: bool, on_leaving: list[Callable[[], Any]]) -> Answer:
        """An export, or a search with beams, is not batched: such a text is one job."""
        assert isinstance(self.pipe.task, CausalLM)
        answer = Answer(self.pipe.task, prompt, is_streamed)
        on_leaving.append(answer.cancel)
        if self.writer and prompt.strategy.beams == 1:
            self.writer.submit(answer.request)
        else:
            job = asyncio.ensure_future(self.batcher.call(partial(_write_alone, answer.request)))
            on_leaving.append(job.cancel)
        return answer

    def close(self) -> None:
        for worker in filter(None, (self.writer, self.batcher)):
            worker.close()


def _write_alone(request: Request, engine: Engine) -> None:
    try:
        for token in _tokens(request, engine):
            if not request.on_token(token):
                break
    except Exception as error:
        return request.on_end(error)
    request.on_end(None)


def _tokens(request: Request, engine: Engine) -> Iterable[int]:
    if request.strategy.beams == 1:
        return request.search(engine)
    options: dict[str, Any] = {"strategy": request.strategy, "constraints": request.constraints}
    [found] = search.generate(engine, [request.prompt], limits=request.limit, end=request.ends, **options)
    return [*found.tokens, *request.ends[: found.ended]]
