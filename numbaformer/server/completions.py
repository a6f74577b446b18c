"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from numbaformer.server import completion_responses, schema
from numbaformer.server.answers import Answer, Piece, Prompt
from numbaformer.server.completion_schema import Chat, Completion, Generation
from numbaformer.server.guard import JsonResponse, as_request_error
from numbaformer.server.limits import RequestError
from numbaformer.server.logprobs import Spelling, chat_logprobs, completion_logprobs
from numbaformer.server.prompts import chat_prompt, raw_prompts
from numbaformer.server.service import Service, notices_of
from numbaformer.server.workers import beside_loop
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.replies import Delta, whole_message

_EVENT_DATA = {"type": "string", "description": "A chunk in OpenAI's shape, an error, or at the end [DONE]."}
_STREAM = {"schema": {"type": "object", "required": ["data"], "properties": {"data": _EVENT_DATA}}}
_UNBUFFERED = {"x-accel-buffering": "no"}  # or nginx would hold a stream back
_NO_TOKENS = slice(0)

router = APIRouter(
    prefix="/v1", route_class=schema.JsonRoute, responses={200: {"content": {"text/event-stream": _STREAM}}}
)


@router.post("/chat/completions", response_model=completion_responses.ChatCompletion)
async def chat(request: Request, body: Chat) -> Response:
    """The answer to a conversation, whole or streamed."""
    task = request.app.state.service.pipe.check_can_chat()
    prompt = await asyncio.to_thread(chat_prompt, task, body)
    spelling = await asyncio.to_thread(Spelling, task.tokenizer) if body.logprobs else None
    return await _respond(request, body, [prompt], _ChatShape(spelling, body.return_token_ids))


@router.post("/completions", response_model=completion_responses.TextCompletion)
async def completions(request: Request, body: Completion) -> Response:
    """Each prompt's continuation, whole or streamed."""
    if not isinstance(task := request.app.state.service.pipe.task, ContinuingTask):
        message = f"this model's task is {task.name}, so it continues no text: use /predict"
        raise RequestError(message, "model")
    prompts = await asyncio.to_thread(raw_prompts, task, body)
    spelling = None if body.logprobs is False else await asyncio.to_thread(Spelling, task.tokenizer)
    return await _respond(request, body, prompts, _TextShape(spelling, body.return_token_ids))


class _TextShape:
    """How `/v1/completions` writes a choice. It has log-probabilities if there is a `spelling`."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    opening: Delta | None = None  # of a streamed choice
    logprobs = staticmethod(completion_logprobs)

    def __init__(self, spelling: Spelling | None, has_ids: bool) -> None:
        self.spelling, self._has_ids = spelling, has_ids

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"text": whole_message(deltas)["content"]}

    def part(self, delta: Delta) -> dict[str, Any]:
        return {"text": delta.get("content", "")}

    def tokens(self, answer: Answer, tokens: slice) -> dict[str, Any]:
        found: dict[str, Any] = {"logprobs": None}
        if self.spelling and tokens != _NO_TOKENS:
            found["logprobs"] = self.logprobs(self.spelling, answer, tokens)
        if self._has_ids:
            found["token_ids"] = answer.request.tokens[tokens]
        return found


class _ChatShape(_TextShape):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening = {"role": "assistant", "content": ""}  # noqa: RUF012
    logprobs = staticmethod(chat_logprobs)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"message": {**whole_message(deltas), "refusal": None}}

    def part(self, delta: Delta) -> dict[str, Any]:
        return {"delta": delta}


async def _respond(request: Request, body: Generation, prompts: list[Prompt], shape: _TextShape) -> Response:
    service: Service = request.app.state.service
    on_leaving = request.scope["on_leaving"]
    answers = [answer for prompt in prompts for answer in service.generate(prompt, body.stream, on_leaving)]
    head: dict[str, Any] = {"id": f"{shape.id_prefix}-{secrets.token_hex(12)}", "object": shape.whole_kind}
    head |= {"created": int(time.time()), "model": service.name}
    if body.stream:
        events = _events(
            answers, {**head, "object": shape.chunk_kind}, shape, body.stream_options.include_usage
        )
        return StreamingResponse(events, headers=_UNBUFFERED, media_type="text/event-stream")
    pieces = [piece for answer in answers async for piece in answer]

    def respond() -> Response:
        choices = [
            {
                "index": index,
                **shape.whole(piece.deltas),
                **shape.tokens(answer, piece.tokens),
                **_end(answer),
            }
            for index, (answer, piece) in enumerate(zip(answers, pieces, strict=True))
        ]
        return JsonResponse({**head, "choices": choices, "usage": _usage(answers), **notices_of(*choices)})

    return await beside_loop(shape.spelling is None and len(answers) == 1, respond)


async def _events(
    answers: list[Answer], head: dict[str, Any], shape: _TextShape, has_usage: bool
) -> AsyncIterator[bytes]:
    """Server-sent events, a choice after another. The last chunk has the notices of all the answers."""
    if has_usage:
        head = {**head, "usage": None}

    def choice(index: int, delta: Delta, tokens: slice = _NO_TOKENS) -> dict[str, Any]:
        return {
            "index": index,
            **shape.part(delta),
            **shape.tokens(answers[index], tokens),
            "finish_reason": None,
        }

    try:
        notices: dict[str, Any] = {}
        for index, answer in enumerate(answers):
            if shape.opening:
                yield _data({**head, "choices": [choice(index, shape.opening)]})
            async for piece in answer:
                for delta, tokens in _chunks(piece):
                    yield _data({**head, "choices": [choice(index, delta, tokens)]})
            last = choice(index, {}) | _end(answer)
            notices = notices_of(notices, last)
            yield _data({**head, "choices": [last], **notices})
        if has_usage:
            yield _data({**head, "choices": [], "usage": _usage(answers), **notices})
    except Exception as error:
        yield _data(as_request_error(error).body)
    yield b"data: [DONE]\n\n"


def _chunks(piece: Piece) -> list[tuple[Delta, slice]]:
    """Each of its deltas, and its tokens with the first. Tokens that wrote no text get an empty delta."""
    if not piece.deltas and piece.tokens.start == piece.tokens.stop:
        return []
    first, *others = piece.deltas or [{}]
    return [(first, piece.tokens), *((delta, _NO_TOKENS) for delta in others)]


def _end(answer: Answer) -> dict[str, Any]:
    return {"finish_reason": answer.finish_reason, **answer.details}


def _data(content: Any) -> bytes:
    """In ASCII, since clients cut a stream at any of Unicode's line breaks."""
    return f"data: {json.dumps(content, separators=(',', ':'), allow_nan=False)}\n\n".encode()


def _usage(answers: list[Answer]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = [answer.request for answer in answers if answer.request.key == 0]
    given, new = sum(len(each.prompt) for each in firsts), sum(len(each.request.tokens) for each in answers)
    usage = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
    return {**usage, "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)}}
