"""A pipeline with the threads that run it."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.prefix_cache import PrefixCache
from numbaformer.inference.runner import BatchRunner
from numbaformer.inference.scheduler import Budget, Scheduler
from numbaformer.inference.search import complete
from numbaformer.machine import memory_size
from numbaformer.notices import with_notices
from numbaformer.pipeline import Pipeline
from numbaformer.server.answers import Answer, Prompt
from numbaformer.server.workers import Batcher, Stepper
from numbaformer.tasks.base import Engine
from numbaformer.tasks.common.files import FileTask
from numbaformer.tasks.common.writing import ContinuingTask

# Of the memory. With the kept prompts and its spare slots, the cache may be three times that.
_CACHE_SHARE = 12
_MOST_ROWS = 32  # texts that are generated at once


def notices_of(*results: Mapping[str, Any]) -> dict[str, Any]:
    """The field `notices`, with each of these results' notices once; or no field, if they have none."""
    return with_notices({}, (notice for result in results for notice in result.get("notices", ())))


class Service:
    def __init__(self, pipe: Pipeline, name: str, splits_long_inputs: bool = False) -> None:
        self.pipe, self.name, self.batcher = pipe, name, Batcher(pipe.engine)
        self.splits_long_inputs = splits_long_inputs  # of a request for embeddings
        self.stepper = Stepper(_scheduler(pipe.engine)) if isinstance(pipe.task, ContinuingTask) else None

    @property
    def takes_files(self) -> bool:
        return isinstance(self.pipe.task, FileTask)

    def generate(
        self, prompt: Prompt, is_streamed: bool, on_leaving: list[Callable[[], Any]]
    ) -> list[Answer]:
        """An answer for each of its choices."""
        assert isinstance(self.pipe.task, ContinuingTask)
        answers = [Answer(self.pipe.task, prompt, choice, is_streamed) for choice in range(prompt.choices)]
        on_leaving += [answer.cancel for answer in answers]
        if self.stepper and prompt.request.rules.sampling.beams == 1:
            _submit(self.stepper, answers)
        else:
            for answer in answers:
                job = asyncio.ensure_future(self.batcher.call(partial(_search_beams, answer)))
                on_leaving.append(job.cancel)
        return answers

    def close(self) -> None:
        for worker in filter(None, (self.stepper, self.batcher)):
            worker.close()


def _submit(stepper: Stepper, answers: list[Answer]) -> None:
    """The others wait for the first one's prefill, and then find their prompt in the prefix cache."""
    first, *others = answers

    def update() -> None:
        first.update()
        for answer in others:
            stepper.submit(answer.request, answer.update)
        others.clear()

    stepper.submit(first.request, update)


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
