"""An answer on its way from the worker that generates it to the event loop that sends it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from numbaformer.inference.request import Request
from numbaformer.notices import with_notices
from numbaformer.tasks.common.tool_use import ToolUse
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.chat import Message
from numbaformer.text.replies import Delta, Reply


class Prompt(NamedTuple):
    text: str | list[Message]
    request: Request  # of which each choice gets a copy
    choices: int = 1
    stop: list[str] | None = None
    tools: ToolUse | None = None


class Piece(NamedTuple):
    deltas: list[Delta]
    tokens: slice  # which of the request's tokens wrote them


class Answer:
    """One choice. Unless it is streamed, it comes as one piece."""

    def __init__(self, task: ContinuingTask, prompt: Prompt, choice: int, is_streamed: bool) -> None:
        # The key leaves out the prompt's place in a list, so that its sample does not depend on that.
        self.request = replace(prompt.request, key=choice, tokens=[], logprobs=[])
        self.text, self._task, self._is_streamed = prompt.text, task, is_streamed
        self._loop, self._pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | BaseException | None]()
        parser = prompt.tools.parser() if prompt.tools else None
        self._reply = Reply(task.tokenizer, task.detokenizer(self.request), prompt.stop, parser)
        self.offsets: list[int] = []  # where each token starts in the answer's text
        self._held: list[Delta] = []
        self._sent = 0  # tokens

    @property
    def finish_reason(self) -> str:
        """In OpenAI's words."""
        if self.request.finish_reason not in ("end", "stop"):
            return "length"
        return "tool_calls" if self._reply.has_calls else "stop"

    @cached_property
    def details(self) -> dict[str, Any]:
        """The field `notices`, if there are any. Ask only once the answer is finished."""
        return with_notices({}, self._task.notices(self.text, self.request))

    def cancel(self) -> None:
        self.request.is_cancelled = True

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
            await asyncio.sleep(0)  # so that a disconnection is noticed, however many pieces are waiting

    def update(self) -> None:
        """Pass on what the request has gained. Its worker calls this after each step that it took part in."""
        request, reply = self.request, self._reply
        for token in request.answer[len(self.offsets) :]:
            self.offsets.append(reply.characters)
            self._held += reply.add(token)
            if reply.is_stopped:
                del request.tokens[len(self.offsets) :]  # beam search has gone on past the stop
                self.cancel()
                break
        if request.finish_reason:
            self._held += reply.rest()
            if reply.is_stopped:
                request.finish_reason = "stop"
        if request.finish_reason or (self._held and self._is_streamed):
            self._send(Piece(self._held, slice(self._sent, len(self.offsets))))
            self._held, self._sent = [], len(self.offsets)
        if request.finish_reason:
            self._send(request.error)

    def _send(self, piece: Piece | BaseException | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)
