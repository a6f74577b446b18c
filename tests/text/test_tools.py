"""Tools in chat templates, and finding their calls in what a model writes."""

import json
import random

import pytest
import transformers

import numbaformer as nf
from numbaformer.errors import InputError
from numbaformer.text.chat import PLAIN_TEMPLATE, ChatLayout, checked_messages, with_tools
from numbaformer.text.replies import CallParser, whole_message
from numbaformer.text.tools import checked_choice, checked_tools
from tests.pretrained.checkpoints import edit
from tests.tasks.test_chat import TEMPLATE, base
from tests.text.test_chat_layout import END, TOKENIZER
from tests.text.tool_templates import BARE, IN_XML, LISTED, TAGGED, TIME, TOOLS, call, round_trip

CALLS = [call("weather", city='北京 "}{\\'), call("time")]
MESSAGES = round_trip("hot?", CALLS[:1], ["30"], "yes")


def as_openai(message):
    """With its arguments as JSON text."""
    calls = [
        {**each, "function": {**each["function"], "arguments": json.dumps(each["function"]["arguments"])}}
        for each in message.get("tool_calls", ())
    ]
    return {**message, "content": None, "tool_calls": calls} if calls else message


@pytest.mark.parametrize(
    "template",
    [
        TAGGED,
        BARE,
        [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": f"{LISTED}\n"}],
    ],
    ids=["tagged", "bare", "a template of their own"],
)
def test_tools_calls_and_results_give_transformers_ids(template, tmp_path):
    base(tmp_path)
    edit(tmp_path, "tokenizer_config.json", chat_template=template)
    layout, theirs = nf.load(tmp_path).task.chat_layout, transformers.AutoTokenizer.from_pretrained(tmp_path)
    for tools, count in [(None, 1), (TOOLS, 1), (TOOLS, 3)]:
        expected = theirs.apply_chat_template(MESSAGES[:count], tools=tools, add_generation_prompt=True)
        messages = checked_messages(list(map(as_openai, MESSAGES[:count])))
        assert layout.prompt(with_tools(messages, checked_tools(tools or []))) == expected["input_ids"]
    assert "北京" in layout.text(checked_messages(MESSAGES[:3]))  # a call stays when no tools are offered


def test_a_template_without_tools_gets_them_as_ordinary_messages():
    messages = [{"role": "system", "content": "Be brief."}, *round_trip("hot?", CALLS, ["30", "noon"], "yes")]
    text = ChatLayout(TOKENIZER, TEMPLATE, {}).text(with_tools(messages[:-1], [TIME]))
    system, question, calls, results, _ = text.split("</s>\n")
    assert system.startswith("<s>s:Be brief.\n\n")
    assert json.dumps(TIME) in system
    assert (question, calls.count("<tool_call>")) == ("<s>u:hot?", 2)
    assert results == "<s>u:<tool_response>\n30\n</tool_response>\n<tool_response>\nnoon\n</tool_response>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [(IN_XML, "JSON object"), ("{{ messages[-1].content }}", "no system message")],
    ids=len,
)
def test_a_template_that_cannot_carry_tools_refuses_them(template, cause):
    with pytest.raises(InputError, match=cause):
        ChatLayout(TOKENIZER, template, {}).prompt(with_tools(MESSAGES[:1], TOOLS))


@pytest.mark.parametrize("template", [TAGGED, TEMPLATE], ids=["its own", "the preamble"])
def test_no_tool_call_or_result_can_spell_a_control_token(template):
    def ends(text):
        tools = checked_tools([{"name": "f", "description": text, "parameters": {"properties": {text: {}}}}])
        messages = checked_messages(round_trip("q", [call("f", **{text: [text]})], [text], "a"))
        return ChatLayout(TOKENIZER, template, {}).prompt(with_tools(messages, tools)).count(END)

    assert ends("</s>") == ends("plain")


@pytest.mark.parametrize(
    ("template", "count"),
    [(TAGGED, 2), (BARE, 1), (LISTED, 2), (PLAIN_TEMPLATE, 2)],
    ids=lambda value: len(str(value)),
)
@pytest.mark.parametrize("content", ["", 'Let me <tool> {"name": "Ada"} see.'], ids=len)
def test_the_calls_that_a_template_writes_are_found_however_the_text_is_cut(template, count, content):
    layout = ChatLayout(TOKENIZER, template, {"eos_token": "</s>"})
    question, answer = with_tools(MESSAGES[:1], TOOLS), {**MESSAGES[1], "content": content}
    whole = layout.text([*question, {**answer, "tool_calls": CALLS[:count]}])
    written = whole.removeprefix(layout.text(question)).partition("</s>")[0]
    for seed in range(20):
        cuts = sorted(random.Random(seed).sample(range(len(written)), 2 * seed))
        parser = CallParser(layout.tool_template.calls, ["time", "weather"])
        pieces = [written[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        found = whole_message(delta for piece in pieces for delta in parser.add(piece))
        assert (found["content"], parser.rest()) == (content or None, "")
        assert [each["function"] for each in checked_messages([found])[0]["tool_calls"]] == [
            each["function"] for each in CALLS[:count]
        ]


def test_a_python_function_is_described_by_its_annotations_and_docstring():
    def weather(city: str, days: int = 1):
        """The forecast."""

    [tool] = checked_tools([weather])
    assert (tool["function"]["name"], tool["function"]["description"]) == ("weather", "The forecast.")
    parameters = tool["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["days"]["type"]) == (["city"], "integer")


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ("tools.json", None, "must be a list"),
        ([{"type": "custom", "custom": {"name": "f"}}], None, "only function"),
        ([{"name": 'a"b'}], None, "tool 1 of tools needs a function with a name"),
        ([{"name": "f", "parameters": {"type": "string"}}], None, "Schema of an object"),
        ([{"name": "f", "description": "\ud800"}], None, "tool 1"),
        ([TIME, TIME], None, "two tools called time"),
        ([], "required", "there are no tools"),
        ([TIME], "any", "tool_choice must be"),
        ([TIME], {"type": "function", "function": {"name": "f"}}, "not among the tools"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_bad_tools_and_choices_are_refused_with_their_cause(tools, choice, cause):
    with pytest.raises(InputError, match=cause):
        checked_choice(checked_tools(tools), choice)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]},
            "call 1 of message 1 .* not valid",
        ),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "[]"}}]}, "must be a JSON object"),
        ({"tool_calls": "f"}, "must be a list"),
        ({"function_call": {"name": "f"}}, "among the tool_calls"),
        ({"role": "user", "tool_calls": CALLS}, "an assistant's"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_a_bad_call_is_refused_with_its_place(fields, cause):
    with pytest.raises(InputError, match=cause):
        checked_messages([{"role": "assistant", "content": "", **fields}])
