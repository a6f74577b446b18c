"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from numbaformer.errors import InputError
from numbaformer.inference.prefix_cache import message_boundaries
from numbaformer.server import limits, schema
from numbaformer.server.guard import JsonResponse, as_request_error
from numbaformer.server.lengths import refuse_oversized, too_long
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Answer, Prompt, Service, notices_of
from numbaformer.tasks.common.writing import ContinuingTask, TooLongError
from numbaformer.text.chat import checked_messages, checked_variables

router = APIRouter(prefix="/v1", route_class=schema.JsonRoute)

_COMPLETION_TOKENS = 16  # OpenAI's default


@router.post("/chat/completions")
async def chat(request: Request, body: schema.Chat) -> Response:
    """The answer to a conversation, whole or streamed."""
    task = request.app.state.service.pipe.check_can_chat()
    prompt = await asyncio.to_thread(_chat_prompt, task, body)
    return await _respond(request, body, [prompt], is_chat=True)


@router.post("/completions")
async def completions(request: Request, body: schema.Completion) -> Response:
    """Each prompt's continuation, whole or streamed."""
    if not isinstance(task := request.app.state.service.pipe.task, ContinuingTask):
        message = f"this model's task is {task.name}, so it continues no text: use /predict"
        raise RequestError(message, "model")
    prompts = await asyncio.to_thread(_raw_prompts, task, body)
    return await _respond(request, body, prompts, is_chat=False)


async def _respond(
    request: Request, body: schema.Generation, prompts: list[Prompt], is_chat: bool
) -> Response:
    service: Service = request.app.state.service
    answers = [service.generate(prompt, body.stream, request.scope["on_leaving"]) for prompt in prompts]
    counts = body.stream_options.include_usage

    prefix, kind = ("chatcmpl", "chat.completion") if is_chat else ("cmpl", "text_completion")
    head: dict[str, Any] = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
    head |= {"created": int(time.time()), "model": service.name}
    if body.stream:
        chunk = {**head, "object": f"{kind}.chunk" if is_chat else kind}
        if counts:
            chunk["usage"] = None
        return StreamingResponse(_events(answers, chunk, is_chat, counts), media_type="text/event-stream")
    choices = []
    for index, answer in enumerate(answers):
        text = "".join([piece async for piece in answer])
        message = {"role": "assistant", "content": text, "refusal": None}
        said = {"message": message} if is_chat else {"text": text}
        choice = {"index": index, **said, "logprobs": None, "finish_reason": answer.finish_reason}
        choices.append(choice | answer.details)
    return JsonResponse({**head, "choices": choices, "usage": _usage(answers), **notices_of(*choices)})


async def _events(
    answers: list[Answer], chunk: dict[str, Any], is_chat: bool, counts: bool
) -> AsyncIterator[bytes]:
    """Server-sent events. The last chunk has the notices of all the answers."""

    def choice(index: int, delta: dict[str, str], reason: str | None = None) -> dict[str, Any]:
        said = {"delta": delta} if is_chat else {"text": delta.get("content", "")}
        return {"index": index, **said, "logprobs": None, "finish_reason": reason}

    try:
        notices: dict[str, Any] = {}
        for index, answer in enumerate(answers):
            if is_chat:
                yield _data({**chunk, "choices": [choice(index, {"role": "assistant", "content": ""})]})
            async for piece in answer:
                yield _data({**chunk, "choices": [choice(index, {"content": piece})]})
            last = choice(index, {}, answer.finish_reason) | answer.details
            notices = notices_of(notices, last)
            yield _data({**chunk, "choices": [last], **notices})
        if counts:
            yield _data({**chunk, "choices": [], "usage": _usage(answers), **notices})
    except Exception as error:
        yield _data(as_request_error(error).body)
    yield b"data: [DONE]\n\n"


def _data(content: Any) -> bytes:
    """In ASCII, since clients cut a stream at any of Unicode's line breaks."""
    return f"data: {json.dumps(content, separators=(',', ':'), allow_nan=False)}\n\n".encode()


def _usage(answers: list[Answer]) -> dict[str, Any]:
    requests = [answer.request for answer in answers]
    given, new = sum(len(each.prompt) for each in requests), sum(len(each.tokens) for each in requests)
    usage = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
    return {**usage, "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in requests)}}


def _chat_prompt(task: ContinuingTask, body: schema.Chat) -> Prompt:
    if len(body.messages) > task.max_length:  # each takes a token at least
        raise too_long(task, "the conversation", "messages")
    with _blaming("messages"):
        messages = checked_messages(body.messages, "messages")
    with _blaming("chat_template_kwargs"):
        variables = checked_variables(body.chat_template_kwargs)
    refuse_oversized(task, task.chat_layout.text(messages, variables), "the conversation", "messages")
    limit = body.max_completion_tokens or body.max_tokens
    [prompt] = _prompts(task, [messages], body, limit, {"chat": True, "template_variables": variables})
    encode = partial(task.chat_layout.prompt, variables=variables)
    prompt.request.boundaries = message_boundaries(messages, prompt.request.prompt, encode)
    return prompt


def _raw_prompts(task: ContinuingTask, body: schema.Completion) -> list[Prompt]:
    for index, text in enumerate(body.prompt):
        refuse_oversized(task, text, f"prompt {index}", "prompt")
    options = {"chat": False, "max_new_tokens": _COMPLETION_TOKENS}
    return _prompts(task, body.prompt, body, body.max_tokens, options)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RequestError(str(error), param) from None


def _prompts(
    task: ContinuingTask,
    texts: list[Any],
    body: schema.Generation,
    limit: int | None,
    options: dict[str, Any],
) -> list[Prompt]:
    """A `limit` that the client gave must fit in the context. A default one is cut to fit."""
    param = "messages" if options["chat"] else "prompt"
    options = options | _sampling(body, task)
    if limit:
        options["max_new_tokens"] = limit
    try:
        requests = task.requests(texts, range(1, len(texts) + 1), options)
    except TooLongError as error:
        raise RequestError(str(error), param, code="context_length_exceeded") from None
    longest = max(len(each.prompt) for each in requests)
    if longest + (limit or 0) > task.max_length:
        sizes = f"{task.max_length:,} tokens, but the prompt has {longest:,} and {limit:,} more are asked for"
        raise RequestError(f"the model's context is {sizes}", param, code="context_length_exceeded")
    for each in requests:
        each.limit = min(each.limit, limits.NEW_TOKENS, task.max_length - len(each.prompt))
        each.key = 0  # so a prompt's sample does not depend on its place in the list
    return [Prompt(text, each, body.stop) for text, each in zip(texts, requests, strict=True)]


def _sampling(body: schema.Generation, task: ContinuingTask) -> dict[str, Any]:
    """What is not given is the checkpoint's, as in `pipe.chat`. With no seed, samples differ."""
    temperature = 0 if body.top_p == 0 else body.temperature
    asks_to_sample = body.top_k or body.min_p or body.top_p not in (None, 1)
    if temperature is None and asks_to_sample and not task.search.get("temperature"):
        temperature = 1.0
    seed = secrets.randbits(63) if body.seed is None else body.seed % (1 << 64)
    found = {"temperature": temperature, "seed": seed, "repetition_penalty": body.repetition_penalty}
    if temperature != 0:
        found |= {"top_p": body.top_p, "top_k": body.top_k, "min_p": body.min_p}
    return {name: value for name, value in found.items() if value is not None}
