"""OpenAI's `/v1/embeddings`."""

import base64
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, field_validator
from starlette.responses import Response

from numbaformer.inference.truncation import room
from numbaformer.server import limits, responses, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.lengths import check_repeated, is_oversized
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service, notices_of
from numbaformer.server.workers import beside_loop, in_parts, is_small
from numbaformer.tasks import Embedder
from numbaformer.tasks.base import Engine, Prediction

_STRETCH = 1 << 16  # characters that are split at once, since tokenising takes hundreds of bytes for each

router = APIRouter(route_class=schema.JsonRoute)


class Embeddings(schema.Body):
    ignored = "model", "user"

    input: Annotated[list[schema.Text], Field(min_length=1, max_length=limits.TEXTS), schema.OneOrMore]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's own width is supported.")
    prompt: schema.Text | None = Field(None, description="The name of one of the model's prompts.")
    prefix: schema.Text | None = Field(None, description="Any text to put before each input.")

    @field_validator("input", mode="wrap")
    @classmethod
    def _refuse_ids(cls, given: Any, validate: Any) -> Any:
        if schema.holds_ids(given):
            raise ValueError(
                "it must be text, since token ids may be of another vocabulary than the model's. "
                "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
            )
        return validate(given)


class _Passage(NamedTuple):
    """An input, or a part of one, that the model can read whole."""

    text: str
    tokens: int


@router.post("/v1/embeddings", response_model=responses.EmbeddingList)
async def embeddings(request: Request, body: Embeddings) -> Response:
    """A vector for each input. OpenAI's clients show no notices, so an input is never cut."""
    service: Service = request.app.state.service
    if not isinstance(task := service.pipe.task, Embedder):
        message = f"this model's task is {task.name}, so it gives no embeddings: serve an embedder"
        raise RequestError(message, "model")
    prefix = task.prefix(body.prompt, body.prefix)
    check_repeated(prefix, len(body.input), "prefix")
    is_quick = is_small(body.input) and is_small([prefix])
    read = partial(_passages, task, prefix, service.splits_long_inputs)
    inputs: list[list[_Passage]] = []
    for part in in_parts(body.input):
        inputs += await beside_loop(is_quick, read, part, len(inputs))
    check_repeated(prefix, sum(map(len, inputs)), "prefix")

    def work(engine: Engine, texts: list[str], lines: list[int]) -> list[Prediction]:
        return task.details(engine, texts, lines, prefix=prefix)

    results: list[Prediction] = []
    for part in in_parts([passage.text for passages in inputs for passage in passages]):
        results += await service.batcher.map(("embeddings", prefix), work, part)
    if body.dimensions not in (None, width := len(results[0]["prediction"])):
        message = f"dimensions is not supported, except as {width}"
        raise RequestError(message, "dimensions", code="unsupported_parameter")

    def respond() -> Response:
        data, remaining = [], iter(results)
        for index, passages in enumerate(inputs):
            own = list(islice(remaining, len(passages)))
            _check_spelled(index, own)
            vector = _spelled(_mean(task, passages, own), body.encoding_format)
            data.append({"object": "embedding", "index": index, "embedding": vector, **notices_of(*own)})
        tokens = sum(passage.tokens for passages in inputs for passage in passages)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        whole = {"object": "list", "data": data, "model": service.name, "usage": usage}
        return JsonResponse(whole | notices_of(*data))

    return await beside_loop(is_quick, respond)


def _passages(
    task: Embedder, prefix: str, may_split: bool, texts: list[str], first: int
) -> list[list[_Passage]]:
    """Those of each input. It refuses an input that is too long, before the model has run on any."""
    inputs = []
    for index, text in enumerate(texts, first):
        if not text:
            raise RequestError(f"input {index} is empty", "input")
        passages = [_measured(task, prefix, text)]
        if passages[0].tokens > task.max_length and may_split:
            passages = [_measured(task, prefix, each) for each in _split(task, prefix, text)]
        if not passages or passages[0].tokens > task.max_length:
            raise _too_long(task, index)
        inputs.append(passages)
    return inputs


def _split(task: Embedder, prefix: str, text: str) -> Iterator[str]:
    for offset in range(0, len(text), _STRETCH):
        stretch = text[offset : offset + _STRETCH]
        yield from (stretch[start:end] for start, end in task.passages(stretch, [prefix], None))


def _measured(task: Embedder, prefix: str, text: str) -> _Passage:
    """A text that is far too long is not tokenised whole, and counts as just too long."""
    whole = (prefix + text).strip()
    if is_oversized(task, whole):
        return _Passage(text, task.max_length + 1)
    return _Passage(text, len(task.tokenizer.encode(whole)))


def _too_long(task: Embedder, index: int) -> RequestError:
    size = room(task) * 3 // 4  # a splitter counts characters, or the tokens of another vocabulary
    message = (
        f"input {index} is too long for the model's context of {task.max_length:,} tokens. Start the server "
        "with --split-long-inputs, which averages the embeddings of a long input's passages; or give your "
        f"text splitter smaller chunks, such as chunk_size={size} with chunk_overlap={size // 10}"
    )
    return RequestError(message, "input", code="context_length_exceeded")


def _check_spelled(index: int, results: Sequence[Prediction]) -> None:
    """A vector would mean little if the vocabulary could spell none of the input's passages."""
    notices = [{each["code"]: each["message"] for each in result.get("notices", ())} for result in results]
    if all("unknown_text" in each for each in notices):
        raise RequestError(f"input {index}: {notices[0]['unknown_text']}", "input", code="unknown_text")


def _mean(task: Embedder, passages: Sequence[_Passage], results: Sequence[Prediction]) -> Any:
    """Each passage weighs as much as it has tokens."""
    vectors = [result["prediction"] for result in results]
    if len(vectors) == 1:
        return vectors[0]
    mean = np.average(vectors, axis=0, weights=[passage.tokens for passage in passages])
    if task.normalise:
        mean *= np.linalg.norm(vectors, axis=1).mean() / (np.linalg.norm(mean) or 1)
    return mean.astype(np.float32)


def _spelled(vector: Any, encoding_format: str) -> Any:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
