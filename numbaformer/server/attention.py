"""`/attention`: what each token of a text attends to."""

from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from starlette.responses import Response

from numbaformer.pipeline.inspection import Inspection, inspect_ids
from numbaformer.server import limits, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service
from numbaformer.tasks.base import Engine
from numbaformer.tasks.common.writing import ContinuingTask

router = APIRouter(route_class=schema.JsonRoute)


@router.post("/attention")
async def attention(request: Request, body: schema.Attention) -> Response:
    """One layer's weights, for one head or as the mean of all. Both count from 1."""
    service: Service = request.app.state.service

    def work(_: Engine) -> dict[str, Any]:
        found = _inspect(service, body.text, "".join(body.answer))
        kinds = {name: maps for name in ("encoder", "decoder", "cross") if (maps := getattr(found, name))}
        if (kind := body.kind or next(reversed(kinds), None)) not in kinds:
            raise RequestError(
                f"kind must be among this model's kinds of attention: {', '.join(kinds) or 'none'}", "kind"
            )
        layers, heads = len(kinds[kind]), len(kinds[kind][0].queries)
        layer = body.layer or layers
        for name, asked, most in (("layer", layer, layers), ("head", body.head or 1, heads)):
            if asked > most:
                raise RequestError(f"{name} must be from 1 to {most}, not {asked}", name)
        weights = kinds[kind][layer - 1].weights
        if not np.isfinite(weights).all():
            raise RequestError("the attention's scores are not numbers: the model's weights are damaged")
        shown = weights[body.head - 1] if body.head else weights.mean(0)
        read = found.target_tokens[:-1] if found.target_tokens and kind != "encoder" else found.tokens
        sides = {"queries": read, "keys": found.tokens if kind == "cross" else read}
        shape = {"kind": kind, "kinds": list(kinds), "layer": layer, "layers": layers, "heads": heads}
        return {**shape, **sides, "weights": shown.astype(float).round(4).tolist()}

    return JsonResponse(await service.batcher.call(work))


def _inspect(service: Service, texts: list[str], answer: str) -> Inspection:
    """A language model's `answer` follows its prompt, and a translator's is its target."""
    pipe, task, parts = service.pipe, service.pipe.task, [*texts, answer]
    if (
        max(map(len, parts)) > limits.SHOWN_CHARACTERS
        or sum(map(len, pipe.tokenizer.encode_batch(parts))) > limits.SHOWN_TOKENS
    ):
        raise RequestError(f"attention is shown for up to {limits.SHOWN_TOKENS} tokens", "text")
    if not isinstance(task, ContinuingTask):
        return pipe.inspect(texts[0] if len(texts) == 1 else (texts[0], texts[1]), answer or None)
    [request] = task.requests(texts[:1], [1], {"chat": bool(task.chat_template)})
    ids = (request.prompt + pipe.tokenizer.encode(answer, special_tokens=False))[: task.max_length]
    return inspect_ids(task, pipe.model, getattr(pipe.engine, "precision", "float32"), ids, [])
