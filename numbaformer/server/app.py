"""The application: its paths, and its first passes, which compile the kernels."""

import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from numbaformer.errors import InputError
from numbaformer.inference import request as inference
from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.engine import NativeEngine
from numbaformer.server import (
    attention,
    completions,
    embeddings,
    page_files,
    predictions,
    rerank,
    responses,
    transcriptions,
    uploads,
)
from numbaformer.server.answers import Prompt
from numbaformer.server.guard import Guard, JsonResponse, as_request_error, refusal
from numbaformer.server.limits import RequestError
from numbaformer.server.schema import first_fault
from numbaformer.server.service import Service
from numbaformer.tasks.common.files import FileTask
from numbaformer.tasks.common.writing import ContinuingTask

router = APIRouter()

_TEXT_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", *rerank.PATHS, "/attention"
# For the paths that a client asks for when one of its settings is wrong.
_ADVICE = {
    **dict.fromkeys(
        ("/chat/completions", "/completions", "/embeddings", "/models"), "The base URL must end in /v1"
    ),
    **dict.fromkeys(
        ("/v1/v1/rerank", "/v1/v2/rerank"), "The base URL of Cohere's client must not end in /v1"
    ),
    **dict.fromkeys(("/v1/embed", "/v2/embed"), "For embeddings, use OpenAI's client and /v1/embeddings"),
    **dict.fromkeys(("/v1/chat", "/v2/chat"), "To chat, use OpenAI's client and /v1/chat/completions"),
    "/v1/responses": "Use /v1/chat/completions: in LangChain, set use_responses_api=False",
}
_STARTED = int(time.time())


def make_app(service: Service, api_key: str | None, origins: Sequence[str] = ()) -> ASGIApp:
    app = FastAPI(
        title="numbaformer",
        version=version("numbaformer"),
        docs_url=None,  # FastAPI's two pages of documentation load from other hosts
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "An error, in OpenAI's shape", "model": responses.Error}},
    )
    app.state.service = service
    if service.takes_files:
        routers = [uploads.router, transcriptions.router]
        for path in _TEXT_PATHS:
            app.post(path, include_in_schema=False)(uploads.refuse_text)
    else:
        routers = [completions.router, embeddings.router, rerank.router, predictions.router, attention.router]
    declares_key = [Depends(HTTPBearer(auto_error=False))] if api_key else []  # the guard checks it
    for each in (router, *routers):
        app.include_router(each, dependencies=declares_key)
    app.get("/health", response_model=responses.Health)(health)
    app.include_router(page_files.router)
    for kind in (RequestError, InputError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(Exception, _pass_on)
    guard = Guard(app, api_key, origins, service.takes_files)
    if not origins:
        return guard
    return CORSMiddleware(guard, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _pass_on(request: Request, error: Exception) -> Response:
    """To the guard, which logs it without its message."""
    raise error


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = first_fault(error.errors())
    elif isinstance(error, HTTPException) and error.status_code == 400:
        error = RequestError(error.detail)
    elif isinstance(error, HTTPException):
        path = request.scope["path"]
        message = f"{error.detail}: {request.method} {path:.100}"
        if path in _ADVICE:
            message += f". {_ADVICE[path]}"
        response = refusal(RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return refusal(as_request_error(error))


async def health(request: Request) -> Response:
    """`cache_rows` counts the KV cache's sequences, but for the prompts that are kept for later turns."""
    stepper, load = request.app.state.service.stepper, {}
    if stepper and isinstance(runner := stepper.scheduler.runner, ContinuousRunner):
        rows = int((runner.cache.lengths >= 0).sum()) - len(runner.prefixes or ())
        load = {"cache_rows": rows, "waiting": len(stepper.scheduler.waiting)}
    return JsonResponse({"status": "ok", **load})


@router.get("/v1/models", response_model=responses.Models)
async def models(request: Request) -> Response:
    return JsonResponse({"object": "list", "data": [_described(request.app.state.service)]})


@router.get("/v1/models/{name:path}", response_model=responses.Model)
async def model(request: Request, name: str) -> Response:
    if name != request.app.state.service.name:
        raise RequestError("this server has no such model", "model", 404, "model_not_found")
    return JsonResponse(_described(request.app.state.service))


def _described(service: Service) -> dict[str, Any]:
    task, engine = service.pipe.task, service.pipe.engine
    found = {"id": service.name, "object": "model", "created": _STARTED, "owned_by": "numbaformer"}
    found |= {"task": task.name, "texts": task.texts_at_once, "max_length": task.max_length}
    return found | {
        "chat": bool(getattr(task, "chat_template", None)),
        "attention": isinstance(engine, NativeEngine) and task.reads_text and not service.takes_files,
        "files": list(task.media.suffixes) if isinstance(task, FileTask) else None,
        "view": task.view._asdict(),
    }


async def warm_up(service: Service) -> None:
    """One short text and several longer ones, since they take different kernels."""
    pipe, task = service.pipe, service.pipe.task
    text = "a"
    if task.sample(text) is None:
        return
    if service.takes_files:
        for count in (1, 2):
            examples = task.checked([task.sample(text)] * count)
            task.predict_as_json(pipe.engine, examples, range(count), **task.sample_options)
        return
    for texts in ([text], [f"{text} b" + " c" * (i % 4) for i in range(16)]):
        for beams in (1, 2) if task.generation else (None,):
            options = {"beams": beams, "max_new_tokens": beams and 3, **task.sample_options}
            with suppress(InputError):  # an embedder does not predict, and a tiny context may not hold these
                pipe.predict(list(map(task.sample, texts)), **options)
        with suppress(InputError):
            pipe.embed(texts)
        if isinstance(task, ContinuingTask) and task.max_length > 8:
            # A lone text needs a few tokens before it drafts, which has kernels of its own.
            limit = min(8, task.max_length - 4)
            requests = [
                inference.Request([0, 1, 2, i % 3], limit, inference.Rules()) for i in range(len(texts))
            ]
            answers = [service.generate(Prompt(text, each), False, [])[0] for each in requests]
            for answer in answers:
                async for _ in answer:
                    pass
    with suppress(InputError):
        pipe.inspect(task.sample(text))
