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
from numbaformer.server.answers import Answer, Prompt
from numbaformer.server.choices import ChatChoices, Choice, TextChoices
from numbaformer.server.completion_schema import Chat, Completion, Generation
from numbaformer.server.guard import JsonResponse, as_request_error
from numbaformer.server.limits import RequestError
from numbaformer.server.logprobs import Spelling
from numbaformer.server.prompts import chat_prompt, raw_prompts
from numbaformer.server.service import Service, notices_of
from numbaformer.server.workers import beside_loop
from numbaformer.tasks.common.writing import ContinuingTask

_EVENT_DATA = {"type": "string", "description": "A chunk in OpenAI's shape, an error, or at the end [DONE]."}
_STREAM = {"schema": {"type": "object", "required": ["data"], "properties": {"data": _EVENT_DATA}}}
_UNBUFFERED = {"x-accel-buffering": "no"}  # or nginx would hold a stream back

router = APIRouter(
    prefix="/v1", route_class=schema.JsonRoute, responses={200: {"content": {"text/event-stream": _STREAM}}}
)


@router.post("/chat/completions", response_model=completion_responses.ChatCompletion)
async def chat(request: Request, body: Chat) -> Response:
    """The answer to a conversation, whole or streamed."""
    task = request.app.state.service.pipe.check_can_chat()
    prompt = await asyncio.to_thread(chat_prompt, task, body)
    spelling = await asyncio.to_thread(Spelling, task.tokenizer) if body.logprobs else None
    return await _respond(request, body, [prompt], ChatChoices(spelling, body.return_token_ids))


@router.post("/completions", response_model=completion_responses.TextCompletion)
async def completions(request: Request, body: Completion) -> Response:
    """Each prompt's continuation, whole or streamed."""
    if not isinstance(task := request.app.state.service.pipe.task, ContinuingTask):
        message = f"this model's task is {task.name}, so it continues no text: use /predict"
        raise RequestError(message, "model")
    prompts = await asyncio.to_thread(raw_prompts, task, body)
    spelling = None if body.logprobs is False else await asyncio.to_thread(Spelling, task.tokenizer)
    return await _respond(request, body, prompts, TextChoices(spelling, body.return_token_ids))


async def _respond(request: Request, body: Generation, prompts: list[Prompt], shape: TextChoices) -> Response:
    service: Service = request.app.state.service
    on_leaving = request.scope["on_leaving"]
    answers = [answer for prompt in prompts for answer in service.generate(prompt, body.stream, on_leaving)]
    head: dict[str, Any] = {"id": f"{shape.id_prefix}-{secrets.token_hex(12)}", "object": shape.whole_kind}
    head |= {"created": int(time.time()), "model": service.name}
    if body.stream:
        head["object"] = shape.chunk_kind
        events = _events(answers, head, shape, body.stream_options.include_usage)
        return StreamingResponse(events, headers=_UNBUFFERED, media_type="text/event-stream")
    pieces = [piece for answer in answers async for piece in answer]

    def respond() -> Response:
        choices = [{"index": i, **each} for i, each in enumerate(map(shape.whole, answers, pieces))]
        return JsonResponse({**head, "choices": choices, "usage": _usage(answers), **notices_of(*choices)})

    return await beside_loop(shape.spelling is None and len(answers) == 1, respond)


async def _events(
    answers: list[Answer], head: dict[str, Any], shape: TextChoices, has_usage: bool
) -> AsyncIterator[bytes]:
    """Server-sent events, a choice after another. The last chunk has the notices of all the answers."""
    if has_usage:
        head = {**head, "usage": None}

    def event(index: int, choice: Choice, **more: Any) -> bytes:
        return _data({**head, "choices": [{"index": index, **choice}], **more})

    try:
        notices: dict[str, Any] = {}
        for index, answer in enumerate(answers):
            for choice in shape.opening(answer):
                yield event(index, choice)
            async for piece in answer:
                for choice in shape.chunks(answer, piece):
                    yield event(index, choice)
            notices = notices_of(notices, answer.details)
            yield event(index, shape.closing(answer), **notices)
        if has_usage:
            yield _data({**head, "choices": [], "usage": _usage(answers), **notices})
    except Exception as error:
        yield _data(as_request_error(error).body)
    yield b"data: [DONE]\n\n"


def _data(content: Any) -> bytes:
    """In ASCII, since clients cut a stream at any of Unicode's line breaks."""
    return f"data: {json.dumps(content, separators=(',', ':'), allow_nan=False)}\n\n".encode()


def _usage(answers: list[Answer]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = [answer.request for answer in answers if answer.request.key == 0]
    given, new = sum(len(each.prompt) for each in firsts), sum(len(each.request.tokens) for each in answers)
    usage = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
    return {**usage, "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)}}
