"""Cohere's rerank API, at each of the paths where clients look for it."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from numbaformer.notices import Notice, with_notices
from numbaformer.server import limits, responses, schema
from numbaformer.server.guard import JsonResponse
from numbaformer.server.lengths import check_repeated
from numbaformer.server.service import Service, notices_of
from numbaformer.server.workers import beside_loop, in_parts, is_small
from numbaformer.tasks.base import Engine, Prediction, Task

PATHS = "/v1/rerank", "/v2/rerank", "/rerank"
_CHARACTERS_A_TOKEN = 8  # which is more than most texts have

router = APIRouter(route_class=schema.JsonRoute)


class TextDocument(schema.Fields):
    text: str


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


Document = Annotated[schema.Text, BeforeValidator(_text_of, json_schema_input_type=str | TextDocument)]


class Rerank(schema.Body):
    ignored = "model", "priority"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"rank_fields": (["text"], [])}

    query: schema.Text
    documents: list[Document] = Field(max_length=limits.DOCUMENTS, fail_fast=True)
    top_n: schema.Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: schema.Count | None = None
    query_prefix: schema.Text | None = None
    document_prefix: schema.Text | None = None
    truncate: bool | None = None


async def rerank(request: Request, body: Rerank) -> Response:
    """The documents in order, the best answer to the query first."""
    service: Service = request.app.state.service
    task, query, documents = service.pipe.task, body.query, body.documents
    options = body.model_dump(include={"query_prefix", "document_prefix", "truncate"}, exclude_none=True)
    check_repeated(query, len(documents), "query", limits.QUERY_CHARACTERS)
    for name in ("query_prefix", "document_prefix"):
        check_repeated(options.get(name, ""), len(documents), name)

    def work(part: list[str], engine: Engine) -> list[Prediction]:
        kept = [_start(task, text, body.max_tokens_per_doc) for text in part]
        # With no documents, a model that cannot rank is still refused.
        results = task.rank(engine, query, kept or [""], **options)
        message = f"The document was truncated to max_tokens_per_doc, which is {body.max_tokens_per_doc}."
        notice: Notice = {"code": "truncated", "message": message}
        return [
            result if start == text else with_notices(result, [notice])
            for result, start, text in zip(results, kept, part, strict=False)
        ]

    found: list[Prediction] = []
    for part in in_parts(documents, extra=len(query)):  # a reranker tokenises the query with each document
        found += await service.batcher.call(partial(work, part))

    def respond() -> Response:
        results = []
        for index in sorted(range(len(found)), key=lambda index: -found[index]["prediction"])[: body.top_n]:
            score = found[index]["prediction"]
            result = {"index": index, "relevance_score": task.relevance(score), "raw_score": score}
            document = {"document": {"text": documents[index]}} if body.return_documents else {}
            results.append(result | document | notices_of(found[index]))
        head = {"id": f"rerank-{secrets.token_hex(12)}", "model": service.name}
        return JsonResponse({**head, "results": results, **notices_of(*found)})

    return await beside_loop(is_small(documents), respond)


def _start(task: Task, text: str, most_tokens: int | None) -> str:
    """Its first tokens. Little more than those is tokenised."""
    if most_tokens is None or len(text.encode()) < most_tokens:  # a token is at least a byte
        return text
    size = _CHARACTERS_A_TOKEN * most_tokens
    while True:
        [(_, offsets)] = task.tokenizer.encode_with_offsets([text[:size]])
        if len(offsets) > most_tokens:
            return text[: offsets[most_tokens - 1][1]]
        if size >= len(text):
            return text
        size *= 2


for path in PATHS:
    router.post(path, response_model=responses.Ranking)(rerank)
