"""From the body of a chat or a completion to the engine's requests, with `n` of them for each text."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numbaformer.errors import InputError
from numbaformer.inference.grammar import GrammarError
from numbaformer.inference.prefix_cache import message_boundaries
from numbaformer.inference.request import Request
from numbaformer.inference.truncation import most_characters
from numbaformer.server import limits
from numbaformer.server.answers import Prompt
from numbaformer.server.completion_schema import Chat, Completion, Generation, ResponseFormat
from numbaformer.server.lengths import refuse_oversized, too_long
from numbaformer.server.limits import RequestError
from numbaformer.tasks.common.tool_use import ToolUse
from numbaformer.tasks.common.writing import ContinuingTask, TooLongError
from numbaformer.text.chat import Message, checked_messages, checked_variables, with_tools
from numbaformer.text.tools import checked_choice, checked_tools

_COMPLETION_TOKENS = 16  # OpenAI's default


def chat_prompt(task: ContinuingTask, body: Chat) -> Prompt:
    characters = len(str((body.messages, body.tools, body.chat_template_kwargs)))
    if len(body.messages) > task.max_length or characters > most_characters(task):
        raise too_long(task, "the conversation", "messages")
    with _blaming("messages"):
        messages = checked_messages(body.messages, "messages")
    with _blaming("chat_template_kwargs"):
        effort = {"enable_thinking": False} if body.reasoning_effort else {}
        variables = checked_variables(effort | body.chat_template_kwargs)
    with _blaming("tools"):
        tools = checked_tools(body.tools)
    with _blaming("tool_choice"):
        choice = checked_choice(tools, body.tool_choice, body.parallel_tool_calls)
    with _blaming("tools"):
        use = ToolUse(task, choice) if choice else None

    shown = tools if use else []
    conversation = with_tools(messages, shown)
    refuse_oversized(task, task.chat_layout.text(conversation, variables), "the conversation", "messages")

    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    options = _options(task, body, body.top_logprobs if body.logprobs else None)
    options |= {"chat": True, "template_variables": variables}
    if use:
        with _blaming("tools"):
            options = use.options(options)
    [request] = _requests(task, [conversation], body, body.max_completion_tokens or body.max_tokens, options)

    def encode(others: list[Message]) -> list[int]:
        return task.chat_layout.prompt(with_tools(others, shown), variables)

    request.boundaries = message_boundaries(messages, request.prompt, encode)
    return Prompt(conversation, request, body.n, body.stop, use)


def raw_prompts(task: ContinuingTask, body: Completion) -> list[Prompt]:
    """A raw prompt is its caller's own layout, so the control tokens that it spells count."""
    if len(body.prompt) * body.n > limits.CHOICES:
        raise RequestError(f"prompts × n is over the limit of {limits.CHOICES}", "n")
    for index, text in enumerate(body.prompt):
        refuse_oversized(task, text, f"prompt {index}", "prompt")
    options = _options(task, body, None if body.logprobs is False else int(body.logprobs))
    options |= {"chat": False, "control_tokens": True, "max_new_tokens": _COMPLETION_TOKENS}
    requests = _requests(task, body.prompt, body, body.max_tokens, options)
    return [Prompt(text, each, body.n, body.stop) for text, each in zip(body.prompt, requests, strict=True)]


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RequestError(str(error), param) from None


def _requests(
    task: ContinuingTask, texts: list[Any], body: Generation, limit: int | None, options: dict[str, Any]
) -> list[Request]:
    """A `limit` that the client gave must fit in the context. A default one is cut to fit."""
    param = "messages" if options["chat"] else "prompt"
    try:
        limited = {"max_new_tokens": limit} if limit else {}
        requests = task.requests(texts, range(1, len(texts) + 1), options | limited)
    except TooLongError as error:
        raise RequestError(str(error), param, code="context_length_exceeded") from None
    except GrammarError as error:
        raise RequestError(str(error), "tools" if "grammar" in options else "response_format") from None
    except InputError as error:
        named = (name for name in ("logit_bias", "logprobs") if name in str(error))
        raise RequestError(str(error), next(named, None)) from None
    longest = max(len(each.prompt) for each in requests)
    if longest + (limit or 0) > task.max_length:
        sizes = f"{task.max_length:,} tokens, but the prompt has {longest:,} and {limit:,} more are asked for"
        message = f"the model's context is {sizes}: lower max_tokens"
        raise RequestError(message, param, code="context_length_exceeded")
    for each in requests:
        each.limit = limit or min(each.limit, limits.NEW_TOKENS, task.max_length - len(each.prompt))
    _check_size([each.limit for each in requests] * body.n, options.get("logprobs"))
    return requests


def _check_size(choices: list[int], alternatives: int | None) -> None:
    """Of the response, from each choice's limit."""
    if len(choices) > 1 and sum(choices) > limits.CHOICE_TOKENS:
        message = f"prompts × n × max_tokens is over the limit of {limits.CHOICE_TOKENS:,}"
        raise RequestError(message, "max_tokens")
    if alternatives is not None and sum(choices) * (1 + alternatives) > limits.LOG_PROBABILITIES:
        message = f"it asks for over {limits.LOG_PROBABILITIES:,} log-probabilities: lower max_tokens"
        raise RequestError(message, "max_tokens")


def _options(task: ContinuingTask, body: Generation, alternatives: int | None) -> dict[str, Any]:
    """What is not given is the checkpoint's, as in `pipe.chat`. With no seed, samples differ."""
    temperature = 0 if body.top_p == 0 else body.temperature
    top_k = body.top_k if body.top_k and body.top_k > 0 else None
    asks_to_sample = top_k or body.min_p or body.top_p not in (None, 1) or body.n > 1
    if temperature is None and asks_to_sample and not task.search.get("temperature"):
        temperature = 1.0
    given: dict[str, Any] = {
        "temperature": temperature,
        "seed": secrets.randbits(63) if body.seed is None else body.seed % (1 << 64),
        "repetition_penalty": body.repetition_penalty,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "logit_bias": body.logit_bias or None,
        "logprobs": alternatives,
        "schema": _schema(body.response_format),
    }
    if temperature != 0:
        given |= {"top_p": body.top_p, "min_p": body.min_p}
    options = {name: value for name, value in given.items() if value is not None}
    if temperature != 0 and body.top_k is not None:
        options["top_k"] = top_k  # None lifts the checkpoint's own
    return options


def _schema(wanted: ResponseFormat) -> dict[str, Any] | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = "response_format has a json_schema if, and only if, that is its type"
        raise RequestError(message, "response_format")
    if wanted.json_schema:
        return wanted.json_schema.content
    return {"type": "object"} if wanted.type == "json_object" else None
