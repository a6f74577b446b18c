"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from numbaformer.errors import InputError
from numbaformer.server import limits
from numbaformer.server.body import Body
from numbaformer.server.guard import JsonResponse, as_request_error
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Answer, Prompt, Service
from numbaformer.tasks.lm import Continue, TooLongError
from numbaformer.text.chat import checked_messages

router = APIRouter(prefix="/v1")

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}
_IGNORED = "model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"
_IGNORED_HINTS = "prompt_cache_key", "prompt_cache_retention", "prediction"  # for speed alone
_COMPLETION_TOKENS = 16  # OpenAI's default


@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    body = await Body.of(request)
    request.app.state.service.pipe.check_can_chat()
    try:
        messages = checked_messages(body.require("messages", list), "messages")
    except InputError as error:
        raise RequestError(str(error), "messages") from None
    within = 1, limits.NEW_TOKENS
    limit = body.take("max_completion_tokens", int, body.take("max_tokens", int, None, within), within)
    return await _respond(request, body, [messages], limit, is_chat=True)


@router.post("/completions")
async def completions(request: Request) -> Response:
    body = await Body.of(request)
    texts, limit = (
        body.texts("prompt", limits.PROMPTS),
        body.take("max_tokens", int, None, (1, limits.NEW_TOKENS)),
    )
    return await _respond(request, body, texts, limit, is_chat=False)


async def _respond(
    request: Request, body: Body, texts: list[Any], limit: int | None, is_chat: bool
) -> Response:
    service: Service = request.app.state.service
    if not isinstance(task := service.pipe.task, Continue):
        raise RequestError(
            f"this model's task is {task.name}, so it continues no text: use /predict", "model"
        )
    is_streamed = body.take("stream", bool, False)
    counts = Body(body.take("stream_options", dict, {})).take("include_usage", bool, False)
    stop, options = body.stops(), {**_sampling(body, task), "chat": is_chat}
    if body.unread.get("logprobs") is False:
        del body.unread["logprobs"]
    body.finish(_NEUTRAL, _IGNORED + _IGNORED_HINTS)
    prompts = await asyncio.to_thread(_prompts, task, texts, limit, options, stop)
    answers = [service.write(prompt, is_streamed, request.scope["on_leaving"]) for prompt in prompts]

    kind = "chat.completion" if is_chat else "text_completion"
    head: dict[str, Any] = {"id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}", "object": kind}
    head |= {"created": int(time.time()), "model": service.name}
    if is_streamed:
        chunk = {**head, "object": kind + ".chunk" * is_chat, **({"usage": None} if counts else {})}
        return StreamingResponse(_events(answers, chunk, is_chat, counts), media_type="text/event-stream")
    choices = []
    for index, answer in enumerate(answers):
        text = "".join([piece async for piece in answer])
        said = (
            {"message": {"role": "assistant", "content": text, "refusal": None}}
            if is_chat
            else {"text": text}
        )
        choices.append({"index": index, **said, "logprobs": None, "finish_reason": answer.finish_reason})
    return JsonResponse({**head, "choices": choices, "usage": _usage(answers)})


async def _events(
    answers: list[Answer], chunk: dict[str, Any], is_chat: bool, counts: bool
) -> AsyncIterator[bytes]:
    """Server-sent events."""

    def event(index: int, delta: dict[str, str], reason: str | None = None) -> bytes:
        said = {"delta": delta} if is_chat else {"text": delta.get("content", "")}
        return _data(
            {**chunk, "choices": [{"index": index, **said, "logprobs": None, "finish_reason": reason}]}
        )

    try:
        for index, answer in enumerate(answers):
            if is_chat:
                yield event(index, {"role": "assistant", "content": ""})
            async for piece in answer:
                yield event(index, {"content": piece})
            yield event(index, {}, answer.finish_reason)
        if counts:
            yield _data({**chunk, "choices": [], "usage": _usage(answers)})
    except Exception as error:
        yield _data(as_request_error(error).body)
    yield b"data: [DONE]\n\n"


def _data(content: Any) -> bytes:
    """In ASCII, since clients cut a stream at any of Unicode's line breaks."""
    return f"data: {json.dumps(content, separators=(',', ':'), allow_nan=False)}\n\n".encode()


def _usage(answers: list[Answer]) -> dict[str, Any]:
    read, written = sum(len(each.request.prompt) for each in answers), sum(each.written for each in answers)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {**usage, "prompt_tokens_details": {"cached_tokens": sum(each.request.reused for each in answers)}}


def _sampling(body: Body, task: Continue) -> dict[str, Any]:
    """What is not given is the checkpoint's, as in `pipe.chat`. With no seed, samples differ."""
    temperature, top_p = (
        body.take("temperature", float, None, (0, 2)),
        body.take("top_p", float, None, (0, 1)),
    )
    top_k, seed = body.take("top_k", int, None, (1, 1 << 30)), body.take("seed", int, secrets.randbits(63))
    if temperature is None and not task.search.get("temperature") and (top_k or (top_p or 1) < 1):
        temperature = 1.0
    found = {"temperature": 0 if top_p == 0 else temperature, "seed": seed % (1 << 64)}
    found |= {"repetition_penalty": body.take("repetition_penalty", float, None, (0.01, 100))}
    found |= {"top_p": top_p, "top_k": top_k} if found["temperature"] != 0 else {}
    return {name: value for name, value in found.items() if value is not None}


def _prompts(
    task: Continue, texts: list[Any], limit: int | None, options: dict[str, Any], stop: list[str]
) -> list[Prompt]:
    name, asked = (
        "messages" if options["chat"] else "prompt",
        limit or (None if options["chat"] else _COMPLETION_TOKENS),
    )
    try:
        prompts, usual, strategy = task.prepare(
            texts, range(1, len(texts) + 1), options | ({"max_new_tokens": asked} if asked else {})
        )
    except TooLongError as error:
        raise RequestError(str(error), name, code="context_length_exceeded") from None
    if (longest := max(map(len, prompts))) + (limit or 0) > task.max_length:
        sizes = f"{task.max_length:,} tokens, but the prompt has {longest:,} and {limit:,} more are asked for"
        raise RequestError(f"the model's context is {sizes}", name, code="context_length_exceeded")
    return [
        Prompt(ids, min(own, limits.NEW_TOKENS, task.max_length - len(ids)), strategy, stop)
        for ids, own in zip(prompts, usual, strict=True)
    ]
