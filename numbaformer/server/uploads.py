"""`/predict` for a model of pictures or recordings, which come as the files of a multipart form.

Such a model gets none of the paths that take texts, since its task would take a text for a file's name.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from fastapi import APIRouter, Request
from pydantic import ValidationError
from starlette.responses import Response

from numbaformer.errors import InputError
from numbaformer.files import parse_json
from numbaformer.server import limits, responses, schema
from numbaformer.server.guard import JsonResponse, is_multipart
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service
from numbaformer.tasks.base import Engine, Prediction

Checked = TypeVar("Checked", bound=schema.Fields)
router = APIRouter()

_MOST_FIELDS, _FIELD_BYTES = 64, 4096
_ADVICE = "send each as a field `file` of a multipart form, as curl's -F file=@NAME does"


def form_schema(fields: dict[str, Any], files: dict[str, Any]) -> dict[str, Any]:
    """For `/openapi.json`, since FastAPI does not read these forms itself."""
    properties = {"file": files, **fields}
    content = {"schema": {"type": "object", "required": ["file"], "properties": properties}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": content}}}


FILE = {"type": "string", "format": "binary"}
_PREDICT_FORM = form_schema({}, {"type": "array", "items": FILE, "minItems": 1, "maxItems": limits.FILES})


class Upload(bytes):
    """A file's bytes. Its `name` is for messages only."""

    name: str

    @classmethod
    def called(cls, name: str, data: bytes) -> Self:
        upload = cls(data)
        upload.name = f"the file {name!r:.100}"
        return upload


class Form(NamedTuple):
    files: list[Upload]
    fields: dict[str, Any]  # a value is JSON if it can be read so, and otherwise text

    def checked(self, kind: type[Checked], **more: Any) -> Checked:
        try:
            return kind.model_validate({**self.fields, **more})
        except ValidationError as error:
            faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
            raise schema.first_fault(faults) from None


async def read_form(request: Request) -> Form:
    """It has at least one file. The guard has limited its size."""
    if not is_multipart(request.headers):
        raise RequestError(f"this model reads files, and takes no paths or addresses: {_ADVICE}", "file")
    files, fields = list[Upload](), dict[str, Any]()
    async with request.form(
        max_files=limits.FILES, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
    ) as form:
        for name, value in form.multi_items():
            if isinstance(value, str) == (name == "file"):
                raise RequestError(
                    f"only `file` holds files, and it takes no path or address: {_ADVICE}", name[:80]
                )
            if not isinstance(value, str):
                files.append(Upload.called(value.filename or "", await value.read()))
            elif name.endswith("[]"):
                fields.setdefault(name, []).append(_value(value))
            elif value:
                fields[name] = _value(value)
    if not files:
        raise RequestError(f"file is required: {_ADVICE}", "file")
    return Form(files, fields)


def _value(text: str) -> Any:
    with suppress(InputError):
        return parse_json(text, "a field")
    return text


async def predictions(service: Service, files: list[Upload], options: dict[str, Any]) -> list[Prediction]:
    """Requests with the same options share their batches."""
    task = service.pipe.task

    def work(engine: Engine, examples: list[Any], lines: list[int]) -> list[Prediction]:
        return task.predict_as_json(engine, examples, lines, **options)

    return await service.batcher.map(repr(options), work, task.checked(files))


@router.post("/predict", response_model=responses.Predictions, openapi_extra=_PREDICT_FORM)
async def predict(request: Request) -> Response:
    """For each `file` of a multipart form, what `predict_details` gives. Other fields are options."""
    form = await read_form(request)
    body = form.checked(schema.Predict, texts=[])
    options = {name: value for name, value in body if value is not None and name not in ("texts", "model")}
    results = await predictions(request.app.state.service, form.files, options)
    return await asyncio.to_thread(JsonResponse, {"results": results})


async def refuse_text(request: Request) -> Response:
    raise RequestError(f"this model reads files, and not texts. Use /predict, and {_ADVICE}")
