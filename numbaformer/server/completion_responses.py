"""What `/v1/chat/completions` and `/v1/completions` give when they do not stream, for `/openapi.json`."""

from typing import Literal

from pydantic import Field

from numbaformer.server.responses import Closed, Noticed


class PromptDetails(Closed):
    cached_tokens: int


class Usage(Closed):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choice(Noticed):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] = Field([], description="With `return_token_ids`.")


class Whole(Noticed):
    id: str
    created: int
    model: str
    usage: Usage


class CalledFunction(Closed):
    name: str
    arguments: str = Field(description="JSON, which is unfinished only if `finish_reason` is `length`.")


class ToolCall(Closed):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(Closed):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] = Field([])


class Alternative(Closed):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogProbs(Closed):
    content: list[ChosenToken]
    refusal: None


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogProbs | None


class ChatCompletion(Whole):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextLogProbs(Closed):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogProbs | None


class TextCompletion(Whole):
    object: Literal["text_completion"]
    choices: list[TextChoice]
