"""Requests that are wrong, too large or abandoned, and a port that is taken."""

import asyncio
import socket
import threading

import pytest

from numbaformer.errors import InputError
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.engine import NativeEngine
from numbaformer.server import running
from numbaformer.text.tokenizer import Tokenizer
from tests.server.clients import post, request, user

ODD = ["[]", "[[]]", '{"a":1}', '""', '"\\ud800"', "true", "-1", "1000", "-1000", "1e-320", "1e308", "1e400"]
ODD += ["NaN", "1" + "0" * 400, str(2**63)]
SEARCH = "beams length_penalty temperature top_k top_p min_p seed repetition_penalty no_repeat_ngram_size"
SEARCH += " early_stopping speculate min_new_tokens stop chat split prefix template_variables"
SEARCH += " engine places self"  # the names of arguments, which no option may reach
SAMPLING = "temperature top_p top_k min_p seed repetition_penalty stop stream_options logprobs n"
SAMPLING += " logit_bias presence_penalty response_format"


@pytest.mark.parametrize(
    ("task", "path", "body", "names"),
    [
        ("lm", "/predict", '"texts":["a"],"max_new_tokens":3,"beams":2', SEARCH),
        ("lm", "/predict", '"texts":["a"],"max_new_tokens":3,"temperature":1', SEARCH),
        ("translate", "/predict", '"texts":["a"],"max_new_tokens":3,"beams":2', SEARCH),
        ("embed", "/predict", '"texts":["a"]', "texts prompt prefix truncate"),
        ("classify", "/predict", '"texts":["a"]', "texts truncate engine"),
        ("lm", "/v1/completions", '"prompt":"a","max_tokens":2', f"prompt {SAMPLING}"),
        (
            "chat",
            "/v1/chat/completions",
            '"messages":[{"role":"user","content":"a"}],"max_tokens":2',
            "messages chat_template_kwargs max_tokens tools tool_choice top_logprobs",
        ),
        ("embed", "/v1/embeddings", '"input":"a"', "input prompt prefix dimensions encoding_format"),
        (
            "score",
            "/v1/rerank",
            '"query":"a","documents":["b"]',
            "query documents top_n query_prefix",
        ),
        ("classify", "/attention", '"text":"a"', "text answer kind layer head"),
    ],
    ids=lambda value: value[:12],
)
def test_no_value_of_any_field_is_a_fault_of_the_servers(task, path, body, names, in_process):
    service = in_process(task)
    assert post(service, path, f"{{{body}}}".encode())[0] == 200
    found = {
        (name, value[:9]): post(service, path, f'{{{body},"{name}":{value}}}'.encode())[0]
        for name in names.split()
        for value in ODD
    }
    assert {case: status for case, status in found.items() if status not in (200, 400)} == {}
    assert {status for (_, value), status in found.items() if value in ("1e400", "NaN")} == {400}


@pytest.mark.parametrize("body", [b"", b"null", b"[]", b'"a"', b"{", b"\xff", b"[" * 500 + b"]" * 500])
def test_a_body_that_is_no_object_is_refused(body, in_process):
    status, found = post(in_process("embed"), "/predict", body)
    assert (status, found["error"]["param"]) == (400, None)
    assert "the body" in found["error"]["message"]


@pytest.mark.parametrize("size", [150_000, 1_000_000])
def test_an_oversized_prompt_is_refused_with_little_of_it_tokenised(size, in_process, monkeypatch):
    service, text, tokenised = in_process("chat"), "on and " * (size // 7), []
    for name in ("encode_batch", "encode_with_control_tokens"):
        method = getattr(Tokenizer, name)

        def counted(self, texts, method=method, **options):
            tokenised.append(sum(map(len, texts)))
            return method(self, texts, **options)

        monkeypatch.setattr(Tokenizer, name, counted)
    for path, body in [
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": user(text)}),
        ("/v1/chat/completions", {"messages": user("") * (size // 40)}),
        ("/predict", {"texts": [text]}),
        ("/attention", {"text": text}),
    ]:
        tokenised.clear()
        status, _ = post(service, path, body)
        assert status == 400
        assert sum(tokenised) < 10_000


@pytest.mark.parametrize(
    ("task", "path", "body"),
    [
        ("lm", "/predict", {"texts": ["a"], "min_new_tokens": 40, "max_new_tokens": 40}),
        ("translate", "/predict", {"texts": ["a"], "beams": 2, "min_new_tokens": 99, "max_new_tokens": 99}),
        ("classify", "/predict", {"texts": ["a b " * 9] * 2000}),
        ("embed", "/v1/embeddings", {"input": ["a b " * 9] * 2000}),
        ("score", "/v1/rerank", {"query": "a", "documents": ["a b " * 9] * 2000}),
    ],
    ids=lambda value: str(value)[:14],
)
def test_the_work_stops_when_its_client_leaves(task, path, body, in_process, monkeypatch):
    service, passes = in_process(task), []
    has_begun, has_left = threading.Event(), threading.Event()
    owner, name = (
        (Decoder, "step")
        if service.pipe.task.generation
        else (NativeEngine, "embeddings" if task == "embed" else "logits")
    )
    method = getattr(owner, name)

    def held(*args):
        passes.append(has_begun.set())
        has_left.wait(30)
        return method(*args)

    monkeypatch.setattr(owner, name, held)

    async def leave():
        await request(service, path, body, leaves=has_begun)
        await asyncio.sleep(0)  # for the cancellation to reach the job
        has_left.set()
        await service.batcher.call(lambda *_: None)

    asyncio.run(leave())
    assert len(passes) == 1


def test_a_port_is_taken_from_the_moment_that_its_server_starts_loading(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def load(model):
        assert model == "first", "the second server began to load"
        running.serve("second", port=port)

    monkeypatch.setattr(running, "load", load)
    with pytest.raises(InputError, match=f"cannot listen on port {port} .* --port"):
        running.serve("first", port=port)


@pytest.mark.parametrize("place", [{"port": 70_000}, {"port": -1}, {"host": "é" * 99, "api_key": "key"}])
def test_an_address_that_cannot_be_is_refused_before_the_model_is_looked_for(place):
    with pytest.raises(InputError, match="cannot listen"):
        running.serve("no such model", **place)
