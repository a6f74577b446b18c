"""What each path takes. A field is obeyed, is known to change nothing, or is refused by name."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Annotated, Any, ClassVar, Self

from fastapi.routing import APIRoute
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from numbaformer.errors import InputError
from numbaformer.server import limits
from numbaformer.server.bodies import parse_body
from numbaformer.server.limits import RequestError
from numbaformer.text.unicode import check_characters


def _whole_characters(text: str) -> str:
    check_characters(text, "the text")
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_stops(value: Any) -> Any:
    """An empty one is how some clients say that there is none."""
    stops = _as_list(value)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def holds_ids(value: Any) -> bool:
    """Whether a field for texts has the ids of a text's tokens, or several texts' ids."""
    match value:
        case [int(), *_] | [[int(), *_], *_]:
            return True
    return False


def _is_same(value: Any, other: Any) -> bool:
    """In JSON, where false is not 0."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


def _with_nulls(schema: dict[str, Any], model: Any) -> None:
    """Makes a model's published schema say what its validators do."""
    properties = schema["properties"]
    for name in properties.keys() - schema.get("required", ()):
        if {"type": "null"} not in properties[name].get("anyOf", ()):
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    if issubclass(model, Body):
        properties |= {name: {"description": "Ignored."} for name in model.ignored}
        for name, values in model.neutral.items():
            properties[name] = {"enum": [*values, None], "description": "Only as it changes nothing."}
        schema["additionalProperties"] = {"type": "null"}


Text = Annotated[str, Field(max_length=limits.CHARACTERS), AfterValidator(_whole_characters)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
OneOrMore = BeforeValidator(_as_list, json_schema_input_type=str | list[str])
Stops = Annotated[
    list[Stop],
    Field(max_length=limits.STOPS),
    BeforeValidator(_as_stops, json_schema_input_type=Stop | list[Stop]),
]
Count = Annotated[int, Field(ge=1, le=1 << 30)]
NewTokens = Annotated[int, Field(ge=1, le=limits.NEW_TOKENS)]


class Fields(BaseModel):
    """A JSON object. No value is converted to another type, and a field that is null counts as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow", json_schema_extra=_with_nulls)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    ignored: ClassVar[tuple[str, ...]] = ("model",)
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # unsupported fields' values that change nothing

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            is_neutral = any(_is_same(value, each) for each in self.neutral.get(name, ()))
            if name not in self.ignored and not is_neutral:
                usual = f", except as {self.neutral[name][0]!r}" if name in self.neutral else ""
                message = f"{name:.80} is not supported{usual}"
                raise RequestError(message, name[:80], code="unsupported_parameter")
        return self


class Predict(Fields):
    """Any further field is an option of the model's task, which checks it."""

    texts: list[Any] = Field(max_length=limits.TEXTS, description="Each is a text, or a pair of texts.")
    max_new_tokens: NewTokens | None = None
    min_new_tokens: int | None = Field(None, ge=0, le=limits.NEW_TOKENS)
    beams: int | None = Field(None, ge=1, le=limits.BEAMS)
    length_penalty: float | None = None
    temperature: float | None = None
    top_k: int | None = Field(None, le=1 << 30)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    no_repeat_ngram_size: int | None = Field(None, le=1 << 30)
    stop: Stops | None = None
    chat: bool | None = None
    split: bool | None = None
    truncate: bool | None = None
    prompt: Text | None = None
    prefix: Text | None = None


def first_fault(errors: Any) -> RequestError:
    """From pydantic's errors, whose locations start with "body"."""
    error = errors[0]
    name, *inner = error["loc"][1:] or [None]
    place = (name or "the body") + "".join(f"[{part!r:.40}]" for part in inner)
    if error["type"] == "missing":
        return RequestError(f"{place} is required", name)
    if error["type"] == "value_error":
        return RequestError(f"{place}: {error['ctx']['error']}", name)
    return RequestError(f"{place} is {error['input']!r:.40}. {error['msg']}", name)


class JsonRoute(APIRoute):
    """Its body is JSON whatever the Content-Type says, since `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_as_json


class _JsonRequest(Request):
    @property
    def headers(self) -> Headers:
        return Headers({"content-type": "application/json"})

    async def json(self) -> Any:
        try:
            return parse_body(await self.body())
        except InputError as error:
            raise HTTPException(400, str(error)) from None  # FastAPI would reword any other exception
