"""The parameters of chat and completions, through OpenAI's client, with transformers as the oracle."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.pretrained.checkpoints import make
from tests.server.clients import post, user
from tests.server.test_tool_calls import CHAT, client_of

ASKED = {"model": "", "messages": user("hi"), "max_tokens": 12}


@pytest.fixture
def service(in_process):
    return in_process("chat")


def their_log_probs(folder, prompt, written):
    """For each of the written tokens, over the vocabulary."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).numpy()


def test_log_probabilities_are_transformers_whole_or_streamed(service, folders):
    asked = {**ASKED, "logprobs": True, "top_logprobs": 3, "temperature": 1, "seed": 1}
    asked["extra_body"] = {"return_token_ids": True}
    whole = client_of(service).create(**asked)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    [choice] = whole.choices
    expected = their_log_probs(
        folders / "chat", service.pipe.task.chat_layout.prompt(user("hi")), choice.token_ids
    )
    for entry, token, own in zip(choice.logprobs.content, choice.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(own[token], abs=1e-4)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(np.sort(own)[:-4:-1], abs=1e-4)
    spelled = b"".join(bytes(each.bytes) for each in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content

    chunks = [chunk.choices[0] for chunk in client_of(service).create(**asked, stream=True)]
    assert [
        each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content
    ] == choice.logprobs.content
    assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids


def test_completions_have_the_older_shape_of_log_probabilities(service, folders):
    letters = {str(token): 100 for token in service.pipe.tokenizer.encode("a", special_tokens=False)}
    body = {"prompt": "xyz", "max_tokens": 3, "logprobs": 0, "logit_bias": letters}
    [choice] = post(service, "/v1/completions", body)[1]["choices"]
    found = choice["logprobs"]
    assert (choice["text"], found["tokens"], found["text_offset"]) == ("aaa", ["a"] * 3, [3, 4, 5])
    assert found["top_logprobs"] == [{"a": each} for each in found["token_logprobs"]]


def test_n_choices_differ_share_their_prompt_and_begin_with_the_lone_answer(service):
    chat, asked = client_of(service), {**ASKED, "messages": user("hi " * 50), "temperature": 1, "seed": 3}
    several, alone = chat.create(**asked, n=3), chat.create(**asked)
    texts = [each.message.content for each in several.choices]
    assert (texts[0], len(set(texts))) == (alone.choices[0].message.content, 3)
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (alone.usage.prompt_tokens, 36)
    streamed = ["", "", ""]
    for chunk in chat.create(**asked, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts

    body = {"prompt": ["a", "b"] * 10, "n": 2, "seed": 0, "max_tokens": 5}
    texts = [each["text"] for each in post(service, "/v1/completions", body)[1]["choices"]]
    assert (texts, len(set(texts))) == (texts[:4] * 10, 4)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_lowers_what_has_been_written(penalty, service, folders):
    body = {**ASKED, penalty: -0.7, "return_token_ids": True}
    written = post(service, CHAT, body)[1]["choices"][0]["token_ids"]
    scores = their_log_probs(folders / "chat", service.pipe.task.chat_layout.prompt(user("hi")), written)
    for place, own in enumerate(scores):
        counts = np.bincount(written[:place], minlength=len(own))
        assert (own + 0.7 * (counts if penalty == "frequency_penalty" else counts > 0)).argmax() == written[
            place
        ]
    assert written != post(service, CHAT, {**body, penalty: 0})[1]["choices"][0]["token_ids"]


def test_json_object_begins_an_object_and_a_cut_one_is_marked(service):
    [choice] = client_of(service).create(**ASKED, response_format={"type": "json_object"}).choices
    assert choice.message.content.startswith("{")
    assert choice.finish_reason == "length" or isinstance(json.loads(choice.message.content), dict)


def test_a_raw_prompts_control_tokens_count_and_one_may_be_a_stop(service):
    layout = service.pipe.task.chat_layout
    body = {"prompt": layout.text(user("hi")), "max_tokens": 12}
    raw, chat = post(service, "/v1/completions", body)[1], post(service, CHAT, ASKED)[1]
    assert raw["usage"]["prompt_tokens"] == chat["usage"]["prompt_tokens"]
    assert raw["choices"][0]["text"] == chat["choices"][0]["message"]["content"]
    body |= {"stop": "<s>", "logit_bias": {str(service.pipe.tokenizer.special_tokens["<s>"]): 100}}
    [choice] = post(service, "/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_values_that_change_nothing_are_taken(service):
    expected = post(service, CHAT, ASKED)[1]["choices"]
    for name, values in {
        "top_k": [0, -1],
        "min_p": [0],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "stop": ["", [], [""]],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "logit_bias": [{}],
        "response_format": [{"type": "text"}],
    }.items():
        for value in values:
            assert post(service, CHAT, {**ASKED, name: value})[1].get("choices") == expected, name


def test_any_max_tokens_that_fits_the_context_is_taken(in_process, tmp_path):
    make(tmp_path, "Qwen2", "ForCausalLM", max_position_embeddings=8192)
    service, body = in_process(tmp_path), {"prompt": "a", "logit_bias": {"4": 100}}
    assert post(service, "/v1/completions", {**body, "max_tokens": 8191})[0] == 200
    assert post(service, "/v1/completions", {**body, "max_tokens": 8192})[0] == 400


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"logit_bias": {"270": 1}}, "logit_bias", "270"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "'a'"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (
            {"n": 128, "max_tokens": 2000, "logprobs": True, "top_logprobs": 20},
            "max_tokens",
            "log-probabilities",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "schema", "not supported"),
        ({"schema": {"not": {}}}, "response_format", "'not'"),
        ({"schema": {"$ref": "file:///schema.json"}}, "response_format", "Nothing is fetched"),
        ({"schema": "schema.json"}, "response_format", "dictionary"),
        ({"functions": [{"name": "f"}]}, "functions", "not supported"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_what_cannot_be_obeyed_is_refused_by_name(options, param, cause, service):
    if "schema" in options:
        options = {"response_format": {"type": "json_schema", "json_schema": options}}
    status, found = post(service, CHAT, ASKED | options)
    assert (status, found["error"]["param"]) == (400, param)
    assert cause in found["error"]["message"]


def test_no_option_of_predict_names_a_file(service, tmp_path):
    (file := tmp_path / "own.json").write_text('{"const": "secret"}')
    for name in ("schema", "choices", "grammar", "tools", "template_variables", "logit_bias"):
        found = post(service, "/predict", {"texts": ["a"], "max_new_tokens": 9, name: str(file)})[1]
        assert "secret" not in str(found)
