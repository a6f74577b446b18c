"""`/predict`: the model's own task, on texts."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from numbaformer.data.label_names import parse_label_names
from numbaformer.server import limits, responses, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.lengths import check_repeated, refuse_oversized
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service
from numbaformer.server.workers import beside_loop, is_small
from numbaformer.tasks import asked_for
from numbaformer.tasks.base import Engine, Prediction
from numbaformer.tasks.common.writing import ContinuingTask

router = APIRouter(route_class=schema.JsonRoute)

_USUAL_NEW_TOKENS = 256  # what a text is taken to need, if its request sets no limit


@router.post("/predict", response_model=responses.Predictions)
async def predict(request: Request, body: schema.Predict) -> Response:
    """For each text, what `predict_details` gives. An embedder's prediction is its vector."""
    service: Service = request.app.state.service
    options = {name: value for name, value in body if value is not None and name not in ("texts", "model")}
    for name, value in options.items():
        if name != "stop":
            check_repeated(str(value), len(body.texts), name[:80])
    key = repr(options)
    # The labels are only parsed, since a client may not name a file of the server's.
    task = await beside_loop(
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
    return await beside_loop(is_small(texts), JsonResponse, {"results": results})


def _check_writing(body: schema.Predict) -> None:
    tokens = max(body.max_new_tokens or _USUAL_NEW_TOKENS, body.min_new_tokens or 0)
    if len(body.texts) * (body.beams or 1) * tokens > limits.WRITTEN:
        raise RequestError(f"texts × beams × max_new_tokens is over the limit of {limits.WRITTEN:,}", "texts")
