"""OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field
from starlette.responses import PlainTextResponse, Response

from numbaformer.server import responses, schema, uploads
from numbaformer.server.guard import JsonResponse
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service, notices_of
from numbaformer.tasks.base import Prediction
from numbaformer.tasks.common.listening import ListeningTask
from numbaformer.text.languages import LANGUAGE_CODES

router = APIRouter()

_LANGUAGE_NAMES = {code: name for name, code in reversed(LANGUAGE_CODES.items())}


class Transcription(schema.Body):
    ignored = "model", "user"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "stream": (False,),
        "timestamp_granularities[]": (["segment"],),
        "chunking_strategy": ("auto",),
    }

    language: str | None = None
    prompt: Annotated[schema.Text, BeforeValidator(str)] | None = None  # a form's digits come as a number
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float | None = Field(None, ge=0, le=1)


_DECLARED: dict[str, Any] = {
    "response_model": responses.Transcript,
    "responses": {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
    "openapi_extra": uploads.form_schema(Transcription.model_json_schema()["properties"], uploads.FILE),
}


@router.post("/v1/audio/transcriptions", **_DECLARED)
async def transcriptions(request: Request) -> Response:
    """A multipart form of a `file`, and any `language`, `prompt`, `response_format` and `temperature`."""
    return await _respond(request, to_english=False)


@router.post("/v1/audio/translations", **_DECLARED)
async def translations(request: Request) -> Response:
    """The same, but the text is in English."""
    return await _respond(request, to_english=True)


async def _respond(request: Request, to_english: bool) -> Response:
    service: Service = request.app.state.service
    if not isinstance(task := service.pipe.task, ListeningTask):
        raise RequestError(f"this model does not listen to recordings: its task is {task.name}", "model")
    form = await uploads.read_form(request)
    body = form.checked(Transcription)
    if len(form.files) > 1:
        raise RequestError("this path takes one file, and /predict several", "file")
    kind = body.response_format
    options = body.model_dump(include={"language", "prompt", "temperature"}, exclude_none=True)
    options |= {"to_english": to_english, "timestamps": kind not in ("json", "text")}
    [result] = await uploads.predictions(service, form.files, options)

    if kind == "json":
        usage = {"type": "duration", "seconds": math.ceil(result["duration"])}
        return JsonResponse({"text": result["prediction"], "usage": usage, **notices_of(result)})
    if kind == "verbose_json":
        return JsonResponse(_verbose(result))
    return PlainTextResponse(task.out_formats[".txt" if kind == "text" else f".{kind}"].render([result]))


def _verbose(result: Prediction) -> dict[str, Any]:
    return {
        "language": _LANGUAGE_NAMES.get(result["language"], result["language"] or ""),
        "duration": result["duration"],
        "text": result["prediction"],
        "segments": [{"id": number, **segment} for number, segment in enumerate(result["segments"])],
        **notices_of(result),
    }
