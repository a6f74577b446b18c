"""What `/v1/chat/completions` and `/v1/completions` take."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema, field_validator

from numbaformer.server import limits
from numbaformer.server.schema import Body, Count, Fields, OneOrMore, Stops, Text, holds_ids


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


def _array(items: Any) -> dict[str, Any]:
    return {"type": ["array", "null"], "items": items}


# Python's callers give these too, so they are checked further down. Here they are only described.
_BIAS = {"type": "number", "minimum": -100, "maximum": 100}
_STRING, _FUNCTION = {"type": "string"}, {"const": "function"}
_CALL = _object("function", id=_STRING, function=_object("name", name=_STRING, arguments=_STRING))
_MESSAGE = _object(
    "role",
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content={"anyOf": [_STRING, _array(_object("text", text=_STRING))]},
    tool_calls=_array(_CALL),
    tool_call_id=_STRING,
)
_DEFINITION = _object(
    "name", name=_STRING, description=_STRING, parameters={"type": "object"}, strict={"type": "boolean"}
)
_TOOL = _object("function", type=_FUNCTION, function=_DEFINITION)
_ALLOWED = _object("mode", "tools", mode={"enum": ["auto", "required"]}, tools=_array(_TOOL))
_TOOL_CHOICE = {
    "anyOf": [{"enum": ["none", "auto", "required"]}, _TOOL, _object("allowed_tools", allowed_tools=_ALLOWED)]
}

Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Body):
    ignored = "name", "description", "strict"  # an answer always follows its schema strictly

    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    ignored = ()

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Generation(Body):
    """What chat and completions share."""

    ignored: ClassVar[tuple[str, ...]] = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),  # for speed
    )
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
    }

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=1 << 30, description="0 and -1 mean all tokens.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[Any, WithJsonSchema(_BIAS)]] = Field(
        {}, max_length=limits.BIASES, description="Its keys are ids in the served model's vocabulary."
    )
    seed: int | None = None
    stop: Stops = Field([])
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class Chat(Generation):
    messages: list[Annotated[Any, WithJsonSchema(_MESSAGE)]] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Annotated[Any, WithJsonSchema(_TOOL)]] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[Any, WithJsonSchema(_TOOL_CHOICE)] = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = Field(None, description="It sets `enable_thinking` to false.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="The chat template's variables.")


class Completion(Generation):
    ignored = (*Generation.ignored, "parallel_tool_calls")
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Generation.neutral,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
        "reasoning_effort": ("none",),
    }

    prompt: Annotated[list[Text], Field(min_length=1, max_length=limits.CHOICES), OneOrMore]
    logprobs: Alternatives | bool = Field(False, description="How many alternatives to give for each token.")

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _refuse_ids(cls, given: Any, validate: Any) -> Any:
        if holds_ids(given):
            raise ValueError("it must be text, since token ids may be of another vocabulary than the model's")
        return validate(given)
