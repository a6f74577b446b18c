"""Tool calls by random models, which only the grammar keeps right, and by a model that has learned them."""

import json
from contextlib import closing

import jsonschema
import numpy as np
import openai
import pandas
import pytest
import torch
import transformers
from starlette.testclient import TestClient

import numbaformer as nf
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.errors import InputError
from numbaformer.server.app import make_app
from numbaformer.server.completion_schema import Chat
from numbaformer.server.prompts import chat_prompt
from numbaformer.server.service import Service
from numbaformer.tasks.schemas.conversations import read_conversations
from tests.pretrained.checkpoints import edit, make
from tests.server.clients import post, user
from tests.tasks.test_chat import TEMPLATE
from tests.text.test_tools import as_openai
from tests.text.tool_templates import BARE, LISTED, TAGGED, TIME, TOOLS, WEATHER, call, round_trip

CHAT = "/v1/chat/completions"
CHATS = [
    round_trip("Oslo?", [call("weather", city="Oslo")], ["3"], "cold"),
    round_trip("Oslo?", [call("weather", city="Oslo")], ["30"], "hot"),
    round_trip("both?", [call("weather", city="北京", hot=True), call("time")], ["9", "noon"], "mild"),
    [*user("hello"), {"role": "assistant", "content": "hi"}],
]
ROWS = [
    {"messages": list(map(as_openai, chat)), "tools": TOOLS, "parallel_tool_calls": True} for chat in CHATS
]


def base(folder, template):
    model = make(folder, "Qwen2", "ForCausalLM", max_position_embeddings=1024)
    edit(folder, "tokenizer_config.json", chat_template=template, additional_special_tokens=["<s>", "</s>"])
    return model


def client_of(service):
    http = TestClient(make_app(service, None))
    return openai.OpenAI(base_url="http://localhost/v1", api_key="key", http_client=http).chat.completions


def called(message):
    return [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]


@pytest.fixture(
    scope="module", params=[TAGGED, BARE, LISTED, TEMPLATE], ids=["tagged", "bare", "listed", "none"]
)
def random_model(request, tmp_path_factory):
    base(folder := tmp_path_factory.mktemp("tools"), request.param)
    with closing(Service(nf.load(folder), "")) as service:
        yield service


def test_a_required_call_follows_its_schema_whole_or_streamed(random_model):
    chat, names = client_of(random_model), set()
    asked = {
        "model": "",
        "messages": user("hi"),
        "tools": TOOLS,
        "tool_choice": "required",
        "n": 6,
        "seed": 1,
    }
    asked |= {"temperature": 2, "logit_bias": dict.fromkeys(map(str, random_model.pipe.task.ends), 3)}
    whole = chat.create(**asked)
    with chat.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for choice, other in zip(whole.choices, streamed.choices, strict=True):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert called(choice.message) == called(other.message)
        for name, arguments in called(choice.message):
            names.add(name)
            jsonschema.validate(
                arguments, WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
            )
    assert names == {"weather", "time"}


def test_a_choice_narrows_the_calls(random_model):
    def ask(**options):
        found = client_of(random_model).create(model="", messages=user("hi"), n=4, seed=0, **options)
        return [[name for name, _ in called(choice.message)] for choice in found.choices]

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIME]}}
    assert ask(tools=TOOLS, tool_choice=WEATHER) == [["weather"]] * 4
    assert ask(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False) == [["time"]] * 4


def test_an_optional_call_may_follow_text_and_is_constrained_once_it_has_begun(random_model):
    """The grammar is driven by hand, since a random model would never begin a call."""
    task = random_model.pipe.task
    grammar = chat_prompt(task, Chat(messages=user("hi"), tools=TOOLS)).request.rules.grammar
    spelled = task.chat_layout.tool_template.calls.spelled

    def is_allowed(text):
        matcher, ids = grammar.matcher(), task.tokenizer.encode_with_control_tokens(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    good, bad = spelled([call("weather", city="北京")]), spelled([call("weather", city="Rome")])
    assert all(map(is_allowed, ["", 'No {"name": "Ada"} <tool>', good, f"Let me see.\n{good}"]))
    assert not any(map(is_allowed, [bad, f"Let me see.\n{bad}", f"{good} and more"]))


def test_with_no_call_allowed_the_tools_change_nothing(in_process):
    service, body = in_process("chat"), {"messages": user("hi"), "max_tokens": 9}
    plain = post(service, CHAT, body)[1]["choices"]
    assert post(service, CHAT, {**body, "tools": TOOLS, "tool_choice": "none"})[1]["choices"] == plain


def test_a_call_that_the_limit_cuts_says_so_and_no_stop_cuts_one(in_process):
    service = in_process("chat")
    body = {"messages": user("hi"), "tools": TOOLS, "tool_choice": WEATHER, "stop": ['"', "\n"]}
    found = post(service, CHAT, body)[1]
    assert found["choices"][0]["finish_reason"] == "tool_calls"
    [cut] = post(service, CHAT, {**body, "max_tokens": found["usage"]["completion_tokens"] - 20})[1][
        "choices"
    ]
    assert (cut["finish_reason"], cut["notices"][0]["code"]) == ("length", "length")


@pytest.mark.parametrize(
    ("strict", "choice", "status"), [(False, "auto", 200), (True, "auto", 400), (False, "required", 400)]
)
def test_a_schema_that_cannot_be_enforced_is_refused_where_it_was_promised(
    strict, choice, status, in_process
):
    tool = {"name": "f", "strict": strict, "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    body = {"messages": user("hi"), "tools": [{"function": tool}], "tool_choice": choice, "max_tokens": 2}
    found_status, found = post(in_process("chat"), CHAT, body)
    assert (found_status, "the tool f has the keyword 'uniqueItems'" in str(found)) == (status, status == 400)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """From a template that has no tools."""
    base((folder := tmp_path_factory.mktemp("tuned")) / "in", TEMPLATE)
    (data := folder / "calls.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    options = {"steps": 300, "lr": 1e-2, "batch_size": 4, "progress": False}
    nf.train("chat", data, valid=data, out=folder / "run", from_=folder / "in", **options)
    with closing(Service(nf.load(folder / "run"), "")) as service:
        yield service


def test_a_tuned_model_calls_a_tool_and_answers_from_its_result(tuned):
    def ask(messages):
        return client_of(tuned).create(model="", messages=messages, tools=TOOLS).choices[0]

    first = ask(user("Oslo?"))
    assert (first.finish_reason, called(first.message)) == ("tool_calls", [("weather", {"city": "Oslo"})])
    for degrees, answer in [("3", "cold"), ("30", "hot")]:
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": degrees}
        second = ask([*user("Oslo?"), first.message, result])
        assert (second.finish_reason, second.message.content) == ("stop", answer)
    both = ask(user("both?")).message
    assert called(both) == [("weather", {"city": "北京", "hot": True}), ("time", {})]
    assert len({each.id for each in both.tool_calls}) == 2
    assert ask(user("hello")).message.to_dict() == {"role": "assistant", "content": "hi", "refusal": None}


def test_the_tools_of_an_earlier_request_are_not_read_again(tuned):
    usages = [post(tuned, CHAT, {"messages": user(text), "tools": TOOLS})[1]["usage"] for text in "ab"]
    assert usages[1]["prompt_tokens"] - usages[1]["prompt_tokens_details"]["cached_tokens"] < 12


def test_with_a_response_format_an_answer_is_a_call_or_follows_that_schema(in_process):
    response_format = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    asked = {"messages": user("hi"), "tools": [TIME], "parallel_tool_calls": False, "n": 30, "seed": 0}
    found = client_of(in_process("chat")).create(model="", response_format=response_format, **asked)
    answers = {each.message.content or called(each.message)[0][0] for each in found.choices}
    assert answers == {'"yes"', '"no"', "time"}


def test_python_gets_the_message_to_append(tuned):
    messages = user("Oslo?")
    messages.append(tuned.pipe.chat(messages, tools=TOOLS))
    assert messages[1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages.append({"role": "tool", "content": "30"})
    assert tuned.pipe.chat(messages, tools=TOOLS) == {"role": "assistant", "content": "hot"}
    assert "".join(each["content"] for each in tuned.pipe.chat(messages, tools=TOOLS, stream=True)) == "hot"
    assert tuned.pipe.evaluate(ROWS)["exact_match"] == 100


def test_the_loss_is_that_of_the_exported_model_over_the_assistants_turns_alone(tuned, tmp_path):
    tuned.pipe.to_transformers(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tmp_path), []
    chat = round_trip("when?", [call("time")], ["ten"], "late")
    for turn in (1, 3):
        prompt = tokenizer.apply_chat_template(chat[:turn], tools=TOOLS, add_generation_prompt=True)[
            "input_ids"
        ]
        ids = torch.tensor(tokenizer.apply_chat_template(chat[: turn + 1], tools=TOOLS)["input_ids"][:-1])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    found = tuned.pipe.evaluate([{"messages": chat, "tools": TOOLS}], max_new_tokens=1)
    assert found["loss"] == pytest.approx(np.mean(losses), 1e-4)


def read(data):
    def plain(message):
        calls = [each["function"] for each in message.get("tool_calls", ())]
        return message["role"], message["content"], calls, message.get("offered_tools")

    return [list(map(plain, chat)) for chat, _ in read_conversations(data, Reading(), LoadReport())]


def test_other_layouts_of_calls_are_read_alike(tmp_path):
    calls = [each["function"] for each in CHATS[2][1]["tool_calls"]]
    turns = [
        ("human", "both?"),
        ("function_call", json.dumps(calls)),
        ("observation", 9),
        ("observation", "noon"),
    ]
    sharegpt = [{"from": role, "value": value} for role, value in [*turns, ("gpt", "mild")]]
    swift = [*user("both?"), *({"role": "tool_call", "content": each} for each in calls), *CHATS[2][2:]]
    functions = json.dumps([each["function"] for each in TOOLS])
    pandas.DataFrame(ROWS[2:3]).to_parquet(tmp_path / "rows.parquet")
    pandas.DataFrame(ROWS[2:3]).to_csv(tmp_path / "rows.csv", index=False)
    [expected] = read(ROWS[2:3])
    assert expected[0][3] == TOOLS
    for data in (
        [{"conversations": sharegpt, "tools": functions}],
        [{"messages": swift, "tools": TOOLS}],
        tmp_path / "rows.parquet",
        tmp_path / "rows.csv",
    ):
        assert read(data) == [expected]
    only_calls = {"role": "assistant", "tool_calls": calls}
    assert read([{"prompt": user("both?"), "completion": [only_calls], "tools": TOOLS}]) == [expected[:2]]
    assert read([{"messages": CHATS[3]}] * 3000 + ROWS[2:3])[-1] == expected


def test_a_column_of_answers_that_is_called_tools_offers_none():
    [[question, answer]] = read([{"question": "Which?", "tools": {"name": "saw"}}])
    assert (question[3], answer[1]) == (None, '{"name": "saw"}')


@pytest.mark.parametrize("tools", ['[{"name": "f"', [{"description": "nameless"}]], ids=str)
def test_bad_tools_in_the_data_name_their_row(tools):
    with pytest.raises(InputError, match="row 2"):
        read([ROWS[0], {**ROWS[0], "tools": tools}])
