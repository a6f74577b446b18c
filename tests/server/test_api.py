"""Each path, through OpenAI's own client where it has one, and the guards in front of them."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import psutil
import pytest

import numbaformer as nf
from numbaformer.server import limits
from tests.compatibility.test_format1 import roughly
from tests.server.clients import begin, call, codes, connect, post, user, wait_for
from tests.server.conftest import serving

CHAT = "/v1/chat/completions"
LONG = {"messages": user("on"), "max_tokens": 2000, "stream": True}


def ask(server, text, **options):
    messages = user(text) if isinstance(text, str) else text
    return server.client.chat.completions.create(model="any", messages=messages, **options)


def test_chat_gives_the_pipelines_answer_whole_or_streamed(served):
    server = served("chat")
    expected = server.pipe.chat(user("你好 there"), max_new_tokens=30)
    parts = [{"role": "user", "content": [{"type": "text", "text": "你好 there"}]}]
    whole = ask(server, parts, max_completion_tokens=30, user="x", n=1, presence_penalty=0, logprobs=False)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    read = len(server.pipe.task.chat_layout.prompt(user("你好 there")))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        read,
        30,
        read + 30,
    )

    *chunks, last = ask(
        server, "你好 there", max_tokens=30, stream=True, stream_options={"include_usage": True}
    )
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens, len({each.id for each in chunks})) == ([], read + 30, 1)
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("chat").id]


def test_an_answer_is_utf8_that_a_terminal_can_show(served):
    connection = connect(served("chat"))
    connection.request("POST", "/predict", '{"texts": ["a"], "\\u4f60\\u597d": 1}')
    assert "你好" in connection.getresponse().read().decode()
    connection.close()
    assert call(served("chat"), "/predict", {"texts": ["a"], "\ud800": 1})[0] == 400


def test_seeds_and_stops_are_obeyed(served):
    server, options = served("chat"), {"temperature": 1.5, "top_p": 0.9}
    text = server.pipe.chat(user("hi"), max_new_tokens=40, seed=7, **options)
    assert ask(server, "hi", max_tokens=40, seed=7, **options).choices[0].message.content == text
    assert len({ask(server, "hi", max_tokens=9, **options).choices[0].message.content for _ in range(3)}) > 1
    stop = next(text[i : i + 2] for i in range(5, 30) if text[i : i + 2].isascii())
    [stopped] = ask(server, "hi", max_tokens=40, seed=7, stop=stop, **options).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    ended = (ask(server, "hi", max_tokens=900, seed=seed, temperature=2) for seed in range(20))
    assert any(
        each.choices[0].finish_reason == "stop" and each.usage.completion_tokens < 900 for each in ended
    )


def test_min_p_and_a_templates_variables_are_obeyed(served):
    server, body = served("chat"), {"messages": user("hi"), "max_tokens": 20, "temperature": 2, "seed": 3}
    options, answers = {"max_new_tokens": 20, "temperature": 2, "seed": 3}, set()
    for given, own in [
        ({}, {}),
        ({"min_p": 0.9}, {"min_p": 0.9}),
        ({"chat_template_kwargs": {"mood": "calm"}}, {"template_variables": {"mood": "calm"}}),
    ]:
        answers.add(found := call(server, CHAT, body | given)[1]["choices"][0]["message"]["content"])
        assert found == server.pipe.chat(user("hi"), **options, **own)
    assert len(answers) == 3


def test_an_answer_that_is_cut_says_so_whole_or_in_a_streams_last_chunk(served):
    server, asked = served("chat"), {"model": "", "messages": user("hi"), "max_tokens": 9}
    whole = server.client.chat.completions.create(**asked).to_dict()
    assert codes(whole) == codes(whole["choices"][0]) == ["length"]
    for options in ({}, {"stream_options": {"include_usage": True}}):
        first, *_, last = server.client.chat.completions.create(**asked, stream=True, **options)
        assert (codes(first.to_dict()), codes(last.to_dict())) == ([], ["length"])
    stop = whole["choices"][0]["message"]["content"][0]
    assert "notices" not in server.client.chat.completions.create(**asked, stop=stop).to_dict()
    assert codes(server.client.completions.create(model="", prompt=["a", "b"]).to_dict()) == ["length"]


def test_the_schema_describes_each_path(served):
    _, found = call(served("embed"), "/openapi.json")
    assert {"/v1/chat/completions", "/v1/embeddings", "/v1/rerank", "/predict"} <= found["paths"].keys()
    assert found["components"]["schemas"]["Rerank"]["required"] == ["query", "documents"]


def test_completions_take_several_prompts_natively_and_from_an_export(served, tmp_path):
    server, prompts = served("lm"), ["a", "", "the cat"]
    nf.export.to_onnx(server.pipe, tmp_path)
    expected = server.pipe.predict(prompts, max_new_tokens=16)
    with serving(tmp_path) as exported:
        for each in (server, exported):
            assert [
                c.text for c in each.client.completions.create(model="", prompt=prompts).choices
            ] == expected
            chunks = each.client.completions.create(model="", prompt="a", stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        ask(server, "hi")


def test_an_answer_is_the_same_in_any_company_and_a_conversation_is_read_once(served):
    server, texts = served("chat"), [f"{i} " * (1 + 41 * i % 300) for i in range(40)]
    expected = [
        server.pipe.chat(user(text), max_new_tokens=25, temperature=i % 2, seed=i)
        for i, text in enumerate(texts)
    ]
    with ThreadPoolExecutor(40) as pool:
        found = list(
            pool.map(lambda i: ask(server, texts[i], max_tokens=25, temperature=i % 2, seed=i), range(40))
        )
    assert [each.choices[0].message.content for each in found] == expected
    first = ask(server, "once", max_tokens=5)
    second = ask(server, [*user("once"), first.choices[0].message, *user("twice")], max_tokens=5)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens


def test_embeddings_in_floats_and_base64(served):
    server, texts = served("embed"), ["a b", "好"]
    for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 by default
        found = server.client.embeddings.create(model="", input=texts, dimensions=24, **form)
        np.testing.assert_array_equal([each.embedding for each in found.data], server.pipe.embed(texts))
    assert found.usage.prompt_tokens == 7
    for options, name in [
        ({"input": "a " * 99}, "input"),
        ({"input": [[1]]}, "input"),
        ({"input": "a", "dimensions": 3}, "dimensions"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            server.client.embeddings.create(model="", **options)
        assert refused.value.param == name


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("translate", {"temperature": 1.0}),
        ("lm", {"beams": 2, "max_new_tokens": 5}),
        *((t, {}) for t in ("classify", "score", "tag", "mlm")),
    ],
)
def test_predict_gives_the_pipelines_details_whoever_shares_its_batch(task, options, served):
    server = served(task)
    batches = [[f"{word} {i}" + " [MASK]" * (task == "mlm") for word in ("a", "b c")] for i in range(12)]
    with ThreadPoolExecutor(12) as pool:
        found = list(
            pool.map(lambda texts: call(server, "/predict", {"texts": texts, **options})[1], batches)
        )
    assert [each["results"] for each in found] == roughly(
        [server.pipe.predict_details(t, **options) for t in batches]
    )
    assert call(server, "/predict", {"texts": ["a"], "model_path": "/tmp"})[0] == 400


def test_attention_is_what_inspect_gives(served):
    server = served("translate")
    _, found = call(server, "/attention", {"text": "a cat", "answer": "so", "layer": 1, "head": 2})
    expected = server.pipe.inspect("a cat", "so")
    assert (found["kind"], found["keys"], found["queries"]) == (
        "cross",
        expected.tokens,
        expected.target_tokens[:-1],
    )
    np.testing.assert_allclose(found["weights"], expected.cross[0].weights[1], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 129},
        {"frequency_penalty": 2.5},
        {"reasoning_effort": "high"},
        {"min_p": 1.1},
        {"logprobs": 0},
        {"mirostat": 2},
        {"chat_template_kwargs": {"messages": []}},
        {"temperature": "hot"},
        {"temperature": 3},
        {"max_tokens": 0},
        {"max_tokens": 10**10},
        {"stop": list("abcde")},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        {"messages": user("\ud800")},
        {"messages": user("a " * 3000)},
        {"messages": []},
    ],
    ids=lambda options: f"{options!a:.30}",
)
def test_what_would_change_the_answer_is_refused_by_name(options, served):
    status, found = call(served("chat"), CHAT, {"messages": user("hi"), **options})
    assert (status, found["error"]["param"], found["error"]["type"]) == (
        400,
        *options,
        "invalid_request_error",
    )


def test_only_this_machines_own_pages_and_programs_may_call(served):
    server = served("chat")
    assert call(server, "/health", Host="rebound.example")[0] == 400
    assert call(server, "/health", Host="localhost:1")[0] == 200
    assert call(server, CHAT, LONG, Origin="http://other.example")[0] == 403
    assert call(server, "/v1/models/..%2Fembed")[0] == call(server, "/docs")[0] == 404
    assert [
        each.laddr.ip
        for each in psutil.Process(server.process.pid).net_connections()
        if each.status == "LISTEN"
    ] == ["127.0.0.1"]


def test_another_address_needs_a_key_and_a_key_is_checked(folders, command):
    assert "needs an --api-key" in command("serve", folders / "embed", "--host", "0.0.0.0").errors
    with serving(folders / "embed", "--api-key", "key") as server:
        assert call(server, "/health")[0] == 200
        assert (
            call(server, "/v1/models")[0] == call(server, "/predict", {}, Authorization="Bearer ke")[0] == 401
        )
        assert server.client.embeddings.create(model="", input="a").data
        assert "cannot listen" in command("serve", folders / "embed", "--port", server.port).errors


def test_a_large_body_and_a_long_queue_are_refused_at_once(served):
    server, connection = served("chat"), connect(served("chat"))
    with begin(server, CHAT, {}, length=10**10) as opened:
        assert b" 413 " in opened.recv(99)
    connection.request("POST", "/predict", iter([b" " * 4096] * 257))
    assert connection.getresponse().status == 413
    connection.close()
    with ExitStack() as stack:
        for _ in range(limits.REQUESTS):
            stack.enter_context(begin(server, CHAT, {}, length=99))
        call(server, "/health")
        with pytest.raises(openai.RateLimitError):
            ask(server, "hi")
    call(server, "/health")
    assert ask(server, "hi", max_tokens=1).choices


def test_sigterm_finishes_the_requests_under_way_and_no_prompt_is_logged(folders):
    with serving(folders / "chat") as server:
        assert call(server, CHAT, {"messages": user("secret " * 999)})[0] == 400
        chunks = ask(server, "secret", max_tokens=1500, stream=True)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert (server.process.wait(30), server.process.stderr.read()) == (0, "")


def test_after_ten_thousand_mixed_requests_nothing_has_leaked_or_changed(folders):
    def one(seed):
        choose = random.Random(seed)
        body = {"messages": user(f"{seed} " * choose.randrange(1, 30)), "max_tokens": choose.randrange(1, 4)}
        if (kind := seed % 5) == 0:
            assert call(server, CHAT, choose.choice([b"{", b"\xff", b"[" * 9999, {"messages": 5}]))[0] == 400
        elif kind == 1:
            with begin(server, CHAT, {**LONG, "stream": seed % 2 == 0}) as opened:
                opened.recv(99) if seed % 4 == 0 else None
        elif kind == 2:
            begin(server, CHAT, body, length=9999).close()
        else:
            path, body = (
                ("/predict", {"texts": ["a"], "max_new_tokens": 1}) if seed % 20 == 3 else (CHAT, body)
            )
            assert call(server, path, body)[0] == 200

    with serving(folders / "chat") as server, ThreadPoolExecutor(8) as pool:
        before, sizes = ask(server, "hi", max_tokens=50).choices, []
        for seeds in (range(2000), range(2000, 10_000)):
            list(pool.map(one, seeds))
            wait_for(server, cache_rows=0, waiting=0)
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert ask(server, "hi", max_tokens=50).choices == before
        server.process.terminate()
        assert server.process.stderr.read() == ""
    print(f"Memory: {sizes[0] / 1e6:.1f} MB, then {sizes[1] / 1e6:.1f} MB")
    assert sizes[1] - sizes[0] < 10e6


def test_predict_takes_labels_but_opens_no_file_of_them(in_process, tmp_path):
    service, texts, labels = in_process("embed"), ["a card", "a fee"], ["card", "fee"]
    results = post(service, "/predict", {"texts": texts, "labels": labels})[1]["results"]
    assert [each["prediction"] for each in results] == service.pipe.predict(texts, labels=labels)
    (tmp_path / "labels.txt").write_text("card\nfee\n")
    assert post(service, "/predict", {"texts": texts, "labels": str(tmp_path / "labels.txt")})[0] == 400
