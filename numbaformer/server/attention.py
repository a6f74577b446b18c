"""`/attention`: what each token attends to, in the passes of the model that make a result."""

from typing import Annotated, Any, Self

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, model_validator
from starlette.responses import Response

from numbaformer.errors import InputError
from numbaformer.pipeline import Pipeline
from numbaformer.pipeline.attention_maps import Layer, block_diagonal, layer_of, placed_prompt, sides
from numbaformer.pipeline.inspection import check_texts
from numbaformer.server import limits, responses, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.limits import RequestError
from numbaformer.server.service import Service
from numbaformer.tasks.base import Engine, Task
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.tasks.views import Pass
from numbaformer.text.chat import Message, checked_messages, count_characters
from numbaformer.text.pieces import token_names
from numbaformer.text.places import Placed, offsets_in, places_of

router = APIRouter(route_class=schema.JsonRoute)

_KINDS = "encoder", "decoder", "cross"  # the last that a model has is its default
_MOST_TEXTS = 128  # messages or documents


class Attention(schema.Body):
    ignored = ()

    text: Annotated[list[schema.Text], Field(max_length=2), schema.OneOrMore] = Field([])
    messages: list[Any] = Field([], description="A conversation, in place of a text.")
    documents: list[schema.Text] = Field([], description="Those that were ranked for the text.")
    answer: Annotated[list[schema.Text], Field(max_length=1), schema.OneOrMore] = Field([])
    answer_ids: list[int] | None = Field(None, description="The very tokens that a language model wrote.")
    kind: str | None = None
    layer: schema.Count | None = None
    head: schema.Count | None = None

    @model_validator(mode="after")
    def _needs_one_input(self) -> Self:
        if bool(self.text) == bool(self.messages):
            raise RequestError("text is required, or else messages", "text")
        if self.documents and (len(self.text) != 1 or self.answer):
            raise RequestError("documents go with one text, which is the query, and no answer", "documents")
        return self

    @property
    def answer_number(self) -> int:
        """In a place, the texts are numbered from 0: those that were given, and then the answer."""
        return len(self.text) + len(self.messages) + len(self.documents)


class AttentionMap(responses.Closed):
    kind: str
    kinds: list[str]
    layer: int
    layers: int
    layer_counts: dict[str, int]
    heads: int
    queries: list[str] = Field(description="The token that each row reads.")
    keys: list[str]
    query_places: list[list[int] | None] = Field(
        description="A text's number, a start and an end. In a decoder, of the token that the row wrote."
    )
    key_places: list[list[int] | None]
    weights: list[list[float]]


@router.post("/attention", response_model=AttentionMap)
async def attention(request: Request, body: Attention) -> Response:
    """One layer's weights, for one head or as the mean of all. Both count from 1."""
    service: Service = request.app.state.service

    def work(engine: Engine) -> Response:
        pipe = service.pipe
        passes, layers = _passes(pipe, engine, body), []
        for each in passes:
            precision = getattr(engine, "precision", "float32")  # which also asks if the client has left
            layers.append(layer_of(pipe.model, precision, each, body.layer))
        return JsonResponse(_map(pipe.task, passes, layers, body))

    response: Response = await service.batcher.call(work)
    return response


def _map(task: Task, passes: list[Pass], layers: list[Layer], body: Attention) -> dict[str, Any]:
    counts = layers[0].counts
    kinds = [each for each in _KINDS if each in counts]
    kind = _checked_kind(body.kind, kinds)
    _check_count("layer", body.layer, counts[kind])
    heads = len(layers[0].attention[kind].queries)
    _check_count("head", body.head, heads)

    chosen = [body.head - 1] if body.head else range(heads)
    weights = block_diagonal([layer.attention[kind].mean_weights(chosen) for layer in layers])
    if not np.isfinite(weights).all():
        raise RequestError("the attention's scores are not numbers: the model's weights are damaged")
    queries, keys = zip(*(sides(each, kind, body.answer_number) for each in passes), strict=True)
    return {
        "kind": kind,
        "kinds": kinds,
        "layer": body.layer or counts[kind],
        "layers": counts[kind],
        "layer_counts": counts,
        "heads": heads,
        "queries": [name for each in queries for name in token_names(task.tokenizer, each.ids)],
        "keys": [name for each in keys for name in token_names(task.tokenizer, each.ids)],
        "query_places": [place for each in queries for place in each.places],
        "key_places": [place for each in keys for place in each.places],
        "weights": weights.astype(float).round(4).tolist(),
    }


def _checked_kind(asked: str | None, kinds: list[str]) -> str:
    if not kinds:
        raise RequestError("this model has no attention", "kind", code="no_attention")
    if asked and asked not in kinds:
        raise RequestError(f"kind must be among this model's kinds of attention: {', '.join(kinds)}", "kind")
    return asked or kinds[-1]


def _check_count(name: str, asked: int | None, most: int) -> None:
    if asked and asked > most:
        raise RequestError(f"{name} must be from 1 to {most}, not {asked}", name)


def _passes(pipe: Pipeline, engine: Engine, body: Attention) -> list[Pass]:
    task, answer = pipe.task, "".join(body.answer)
    if not task.reads_text:
        raise RequestError("attention is shown on texts, and this model reads none", code="no_attention")
    if max(len(body.messages), len(body.documents)) > _MOST_TEXTS:
        raise _too_long(f"{_MOST_TEXTS} messages or documents")
    messages = checked_messages(body.messages, "messages") if body.messages else []
    texts = [*body.text, *body.documents, answer]
    if sum(map(len, texts)) + sum(map(count_characters, messages)) > limits.SHOWN_CHARACTERS:
        raise _too_long(f"{limits.SHOWN_CHARACTERS:,} characters")
    texts += [message["content"] for message in messages]
    _check_tokens(sum(map(len, task.tokenizer.encode_batch(texts, special_tokens=False))))

    if body.documents:
        passes = task.ranking_passes(body.text[0], body.documents)
    elif isinstance(task, ContinuingTask):
        passes = [_continuation(task, _prompt(task, body.text, messages), body, engine.vocab_size)]
    elif messages or body.answer_ids:
        raise InputError(f"messages and answer_ids are for a language model, and this task is {task.name}")
    else:
        check_texts(task, pipe.model, body.text)
        passes = task.passes(engine, body.text, answer or None)

    if any(len(each.source.ids) > task.max_length for each in passes):
        raise _too_long(f"what the model reads in one pass, which is {task.max_length:,} tokens")
    _check_tokens(max(sum(len(side.ids) for side in own) for own in zip(*passes, strict=True)))
    return passes


def _check_tokens(count: int) -> None:
    if count > limits.SHOWN_TOKENS:
        raise _too_long(f"{limits.SHOWN_TOKENS:,} tokens")


def _too_long(limit: str) -> RequestError:
    return RequestError(f"attention is shown for up to {limit}", "text", code="context_length_exceeded")


def _prompt(task: ContinuingTask, texts: list[str], messages: list[Message]) -> Placed:
    """To a chat model, a text is a user's message."""
    if len(texts) == 2:
        raise RequestError("a language model takes one text, and its answer as `answer`", "text")
    if messages or task.chat_template:
        messages = messages or [{"role": "user", "content": texts[0]}]
        _check_tokens(len(task.chat_layout.prompt(messages)))
        return placed_prompt(messages, task.chat_layout.prompt, task.tokenizer)
    if not (prompt := task.encode(texts[0]).placed()).ids:
        raise RequestError("the text is empty", "text")
    return prompt


def _continuation(task: ContinuingTask, prompt: Placed, body: Attention, vocab_size: int) -> Pass:
    """The prompt with its answer, as far as that stayed within the context."""
    tokenizer, answer = task.tokenizer, "".join(body.answer)
    if len(prompt.ids) > task.max_length:
        raise _too_long(f"the model's context of {task.max_length:,} tokens")
    ids = body.answer_ids or tokenizer.encode(answer, special_tokens=False)
    _check_tokens(len(ids))
    if not all(0 <= each < vocab_size for each in ids):
        raise RequestError(f"answer_ids must be from 0 to {vocab_size - 1}", "answer_ids")
    ids = ids[: task.max_length - len(prompt.ids)]
    places = places_of(offsets_in(answer, ids, tokenizer, prompt.ids), body.answer_number)
    return Pass(Placed(prompt.ids + ids, prompt.places + places))
