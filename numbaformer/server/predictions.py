"""`/v1/embeddings`, `/v1/rerank`, `/predict` and `/attention`: whole jobs, which the batcher runs."""

import asyncio
import base64
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from numbaformer.data.inputs import checked_texts
from numbaformer.pipeline.inspection import Inspection, inspect_ids
from numbaformer.server import limits
from numbaformer.server.body import Body
from numbaformer.server.guard import JsonResponse
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service
from numbaformer.tasks.embed import Embed
from numbaformer.tasks.lm import Continue
from numbaformer.tasks.score import Score
from numbaformer.tasks.truncation import most_characters

router = APIRouter()

_USUAL_NEW_TOKENS = 256  # what a text is taken to need, if its request sets no limit


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    service: Service = request.app.state.service
    body, task = await Body.of(request), service.pipe.embedder
    texts, form = body.texts("input", limits.TEXTS), body.take("encoding_format", str, "float")
    if form not in ("float", "base64"):
        raise RequestError(f"encoding_format must be float or base64, not {form!r:.40}", "encoding_format")
    dimensions, prefix = (
        body.take("dimensions", int),
        task.prefix(body.take("prompt", str), body.take("prefix", str)),
    )
    body.finish(ignored=("model", "user"))
    sequences = await asyncio.to_thread(_within_limit, task, texts, prefix)
    vectors = await service.batcher.map(
        "embed", lambda each, _: task.vectors(service.pipe.engine, each), sequences
    )
    if dimensions not in (None, width := len(vectors[0])):
        raise RequestError(
            f"dimensions is not supported, except as {width}", "dimensions", code="unsupported_parameter"
        )

    def respond() -> Response:
        spelled = (
            base64.b64encode(v.astype("<f4").tobytes()).decode() if form == "base64" else v.tolist()
            for v in vectors
        )
        data = [{"object": "embedding", "index": i, "embedding": each} for i, each in enumerate(spelled)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, sequences)))
        return JsonResponse({"object": "list", "data": data, "model": service.name, "usage": usage})

    return await asyncio.to_thread(respond)


def _within_limit(task: Embed, texts: list[str], prefix: str) -> list[list[int]]:
    """As OpenAI's API does, it refuses a text rather than cut it."""
    most = most_characters(task)
    if len(prefix) * len(texts) > limits.BODY_BYTES:
        raise RequestError("the prefix is too long for so many inputs", "prefix")
    sequences = task.tokenizer.encode_batch([(prefix + text).strip()[:most] for text in texts])
    for index, (text, ids) in enumerate(zip(texts, sequences, strict=True)):
        if not text:
            raise RequestError(f"input {index} is empty", "input")
        if len(ids) > task.max_length or len(text) > most:
            raise RequestError(
                f"input {index} is over the model's limit of {task.max_length:,} tokens",
                "input",
                code="context_length_exceeded",
            )
    return sequences


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    service: Service = request.app.state.service
    body, pipe = await Body.of(request), service.pipe
    [query], given = checked_texts([body.require("query", str)]), body.require("documents", list)
    body.unread["documents"] = [each.get("text") if isinstance(each, dict) else each for each in given]
    documents, top = (
        body.texts("documents", limits.TEXTS, required=False),
        body.take("top_n", int, None, (1, 1 << 30)),
    )
    returns = body.take("return_documents", bool, False)
    body.finish(ignored=("model",))
    if len(query) * len(documents) > 8 * limits.BODY_BYTES:
        raise RequestError("the query is too long for so many documents", "query")
    if isinstance(task := pipe.task, Score) and 2 in task.texts_at_once and documents:
        pairs = [(query, document) for document in documents]
        found = await service.batcher.map(
            "rerank", lambda each, _: task.score_pairs(pipe.engine, each), pairs
        )
        ranked = sorted(enumerate(map(float, found)), key=lambda each: -each[1])[:top]
    else:
        ranked = await service.batcher.call(lambda: pipe.rank(query, documents, top))
    results = [
        {"index": i, "relevance_score": score, **({"document": {"text": documents[i]}} if returns else {})}
        for i, score in ranked
    ]
    return JsonResponse({"model": service.name, "results": results})


@router.post("/predict")
async def predict(request: Request) -> Response:
    service: Service = request.app.state.service
    body, task, engine = await Body.of(request), service.pipe.task, service.pipe.engine
    texts = checked_texts(body.require("texts", list), task.texts_at_once)
    if len(texts) > limits.TEXTS:
        raise RequestError(f"texts may hold up to {limits.TEXTS:,}", "texts")
    options = _search(body, len(texts)) if task.generation else {}
    options |= {name: value for name, value in body.unread.items() if name != "model"}
    if len(repr(options)) * max(1, len(texts)) > 8 * limits.BODY_BYTES:
        raise RequestError("the options are too long for so many texts")

    def work(each: list[Any], lines: list[int]) -> Any:
        if isinstance(task, Embed):
            task.check_options(options, "prompt", "prefix")
            return [
                {"prediction": v.tolist()}
                for v in task.embeddings(engine, each, lines, False, task.prefix(**options))
            ]
        return task.predict(engine, each, lines, **options)

    results = await service.batcher.map(repr(options), work, texts) if texts else []
    return await asyncio.to_thread(JsonResponse, {"results": results})


def _search(body: Body, texts: int) -> dict[str, Any]:
    """The options that decide how much work a request is. The task checks the others."""
    found = {
        name: body.take(name, int, None, (0, limits.NEW_TOKENS))
        for name in ("max_new_tokens", "min_new_tokens")
    }
    found |= {"beams": body.take("beams", int, None, (1, limits.BEAMS))}
    found |= {name: body.take(name, bool) for name in ("chat", "split")}
    tokens = max(found["max_new_tokens"] or _USUAL_NEW_TOKENS, found["min_new_tokens"] or 0)
    if texts * (found["beams"] or 1) * tokens > limits.WRITTEN:
        raise RequestError(f"texts × beams × max_new_tokens is over the limit of {limits.WRITTEN:,}", "texts")
    found["stop"] = body.stops() or None
    return {name: value for name, value in found.items() if value is not None}


@router.post("/attention")
async def attention(request: Request) -> Response:
    """One layer's weights, for one head or as the mean of all. Both count from 1."""
    service: Service = request.app.state.service
    body = await Body.of(request)
    texts, answer = body.texts("text", 2), "".join(body.texts("answer", 1, required=False))
    kind, layer, head = body.take("kind", str), body.take("layer", int), body.take("head", int)
    body.finish()

    def work() -> dict[str, Any]:
        found = _inspect(service, texts, answer)
        kinds = {name: maps for name in ("encoder", "decoder", "cross") if (maps := getattr(found, name))}
        if (chosen := kind or next(reversed(kinds), None)) not in kinds:
            raise RequestError(
                f"kind must be among this model's kinds of attention: {', '.join(kinds) or 'none'}", "kind"
            )
        layers, heads = len(kinds[chosen]), len(kinds[chosen][0].queries)
        asked = Body({"layer": layer, "head": head})
        weights = kinds[chosen][asked.take("layer", int, layers, (1, layers)) - 1].weights
        shown = (
            weights[asked.take("head", int, None, (1, heads)) - 1] if head is not None else weights.mean(0)
        )
        read = found.target_tokens[:-1] if found.target_tokens and chosen != "encoder" else found.tokens
        sides = {"queries": read, "keys": found.tokens if chosen == "cross" else read}
        shape = {
            "kind": chosen,
            "kinds": list(kinds),
            "layer": layer or layers,
            "layers": layers,
            "heads": heads,
        }
        return {**shape, **sides, "weights": shown.astype(float).round(4).tolist()}

    return JsonResponse(await service.batcher.call(work))


def _inspect(service: Service, texts: list[str], answer: str) -> Inspection:
    """A language model's `answer` follows its prompt, and a translator's is its target."""
    pipe, task = service.pipe, service.pipe.task
    if (
        sum(map(len, pipe.tokenizer.encode_batch([each[:20_000] for each in (*texts, answer)])))
        > limits.SHOWN_TOKENS
    ):
        raise RequestError(f"attention is shown for up to {limits.SHOWN_TOKENS} tokens", "text")
    if not isinstance(task, Continue):
        return pipe.inspect(texts[0] if len(texts) == 1 else (texts[0], texts[1]), answer or None)
    [prompt], _, _ = task.prepare(texts[:1], [1], {"chat": bool(task.chat_template)})
    ids = (prompt + pipe.tokenizer.encode(answer, special_tokens=False))[: task.max_length]
    return inspect_ids(task, pipe.model, getattr(pipe.engine, "precision", "float32"), ids, [])
