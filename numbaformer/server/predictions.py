"""`/v1/embeddings`, `/v1/rerank` and `/predict`: whole jobs, which the batcher runs."""

import asyncio
import base64
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from starlette.responses import Response

from numbaformer.data.label_names import parse_label_names
from numbaformer.server import limits, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.lengths import refuse_oversized, too_long
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service, notices_of
from numbaformer.tasks import asked_for
from numbaformer.tasks.base import Engine, Prediction, Task
from numbaformer.tasks.common.writing import ContinuingTask

Result = TypeVar("Result")
router = APIRouter(route_class=schema.JsonRoute)

_USUAL_NEW_TOKENS = 256  # what a text is taken to need, if its request sets no limit
_QUERY_CHARACTERS_AT_ONCE = 1 << 19
_FEW_TEXTS, _FEW_CHARACTERS = 2, 1000
_REFUSED_NOTICES = {"truncated": "context_length_exceeded", "unknown_text": "unknown_text"}  # errors' codes


def _is_small(texts: list[Any]) -> bool:
    return len(texts) <= _FEW_TEXTS and sum(len(str(text)) for text in texts) <= _FEW_CHARACTERS


async def _beside_loop(is_small: bool, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it on a thread, so that other clients do not wait. A small request's work takes less than that."""
    return function(*arguments) if is_small else await asyncio.to_thread(function, *arguments)


@router.post("/v1/embeddings")
async def embeddings(request: Request, body: schema.Embeddings) -> Response:
    """As OpenAI's API does, it refuses a text rather than give a vector that stands for a part of it."""
    service: Service = request.app.state.service
    task = service.pipe.embedder
    prefix = task.prefix(body.prompt, body.prefix)
    _check_repeated(prefix, len(body.input), "prefix")
    is_small = _is_small([prefix + text for text in body.input[: _FEW_TEXTS + 1]])
    tokens = await _beside_loop(is_small, _count_tokens, task, body.input, prefix)

    def work(engine: Engine, texts: list[str], lines: list[int]) -> list[Prediction]:
        return task.details(engine, texts, lines, prefix=prefix)

    results = await service.batcher.map(("embeddings", prefix), work, body.input)
    for index, result in enumerate(results):
        for notice in result.get("notices", ()):
            if code := _REFUSED_NOTICES.get(notice["code"]):
                raise RequestError(f"input {index}: {notice['message']}", "input", code=code)
    if body.dimensions not in (None, width := len(results[0]["prediction"])):
        message = f"dimensions is not supported, except as {width}"
        raise RequestError(message, "dimensions", code="unsupported_parameter")

    def spelled(vector: Any) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def respond() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": spelled(result["prediction"])}
            for index, result in enumerate(results)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        whole = {"object": "list", "data": data, "model": service.name, "usage": usage}
        return JsonResponse(whole | notices_of(*results))

    return await _beside_loop(is_small, respond)


def _count_tokens(task: Task, texts: list[str], prefix: str) -> int:
    """It refuses an input that is too long, before the model has run on any."""
    total = 0
    for index, text in enumerate(texts):
        name, whole = f"input {index}", (prefix + text).strip()
        if not text:
            raise RequestError(f"{name} is empty", "input")
        refuse_oversized(task, whole, name, "input")
        count = len(task.tokenizer.encode(whole))
        if count > task.max_length:
            raise too_long(task, name, "input")
        total += count
    return total


def _check_repeated(text: str, times: int, name: str, most: int = limits.BODY_BYTES) -> None:
    """What is read again with each text would let a small body ask for much work."""
    if len(text) * times > most:
        raise RequestError(f"{name} is too long for so many texts: it is read with each of them", name)


@router.post("/v1/rerank")
async def rerank(request: Request, body: schema.Rerank) -> Response:
    """The documents in order, the best answer to the query first."""
    service: Service = request.app.state.service
    query, documents = body.query, body.documents
    options = body.model_dump(include={"query_prefix", "document_prefix", "truncate"}, exclude_none=True)
    _check_repeated(query, len(documents), "query", limits.QUERY_CHARACTERS)
    for name in ("query_prefix", "document_prefix"):
        _check_repeated(options.get(name, ""), len(documents), name)

    def work(part: list[str], engine: Engine) -> list[Prediction]:
        # With no documents, a model that cannot rank is still refused.
        return service.pipe.task.rank(engine, query, part or [""], **options)[: len(part)]

    # A reranker tokenises the query with each document, so a long query takes a few documents at a time.
    at_once = max(1, _QUERY_CHARACTERS_AT_ONCE // max(1, len(query)))
    found: list[Prediction] = []
    for start in range(0, max(1, len(documents)), at_once):
        found += await service.batcher.call(partial(work, documents[start : start + at_once]))
    best = sorted(range(len(found)), key=lambda index: -found[index]["prediction"])[: body.top_n]
    results = []
    for index in best:
        result = {"index": index, "relevance_score": found[index]["prediction"], **notices_of(found[index])}
        if body.return_documents:
            result["document"] = {"text": documents[index]}
        results.append(result)
    return JsonResponse({"model": service.name, "results": results, **notices_of(*found)})


@router.post("/predict")
async def predict(request: Request, body: schema.Predict) -> Response:
    """For each text, what `predict_details` gives. An embedder's prediction is its vector."""
    service: Service = request.app.state.service
    options = {name: value for name, value in body if value is not None and name not in ("texts", "model")}
    for name, value in options.items():
        if name != "stop":
            _check_repeated(str(value), len(body.texts), name[:80])
    key = repr(options)
    # The labels are only parsed, since a client may not name a file of the server's.
    task = await _beside_loop(
        "labels" not in options, asked_for, service.pipe.task, options, parse_label_names
    )
    texts = task.checked(body.texts)
    if task is not service.pipe.task and len(str(texts)) * len(task.label_names) > limits.QUERY_CHARACTERS:
        raise RequestError("texts is too long for so many labels: it may be read with each of them", "texts")
    if task.generation:
        _check_writing(body)
    if isinstance(task, ContinuingTask):
        for index, text in enumerate(texts):
            if len(text) > task.max_length:
                await asyncio.to_thread(refuse_oversized, task, text, f"texts[{index}]", "texts")

    def work(engine: Engine, texts: list[Any], lines: list[int]) -> list[Prediction]:
        return task.predict_as_json(engine, texts, lines, **options)

    results = await service.batcher.map(key, work, texts) if texts else []
    return await _beside_loop(_is_small(texts), JsonResponse, {"results": results})


def _check_writing(body: schema.Predict) -> None:
    tokens = max(body.max_new_tokens or _USUAL_NEW_TOKENS, body.min_new_tokens or 0)
    if len(body.texts) * (body.beams or 1) * tokens > limits.WRITTEN:
        raise RequestError(f"texts × beams × max_new_tokens is over the limit of {limits.WRITTEN:,}", "texts")
