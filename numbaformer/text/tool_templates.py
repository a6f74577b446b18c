"""How a chat template lays out tools and their calls. That is found by rendering examples, not by its name.

A template that knows nothing of tools gets a preamble, which turns them into ordinary messages.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.tools import Call, Tool

Render = Callable[[list[dict[str, Any]], bool, list[Tool]], str]
"""From messages, whether an answer is to follow them, and tools, to their text."""

# It is Jinja, so that a tuned model takes it along into transformers and llama.cpp.
PREAMBLE = r"""
{%- set plain = namespace(messages=[], system='', text='', results='') %}
{%- if tools %}
    {%- set plain.system = 'You can call these tools:\n<tools>' %}
    {%- for tool in tools %}
        {%- set plain.system = plain.system + '\n' + (tool | tojson) %}
    {%- endfor %}
    {%- set plain.system = plain.system + '\n</tools>\n\nTo call one, write:\n<tool_call>\n' %}
    {%- set plain.system = plain.system + '{"name": NAME, "arguments": JSON_OBJECT}\n</tool_call>' %}
    {%- if messages[0].role != 'system' %}
        {%- set plain.messages = [{'role': 'system', 'content': plain.system}] %}
    {%- endif %}
{%- endif %}
{%- for message in messages %}
    {%- if loop.first and message.role == 'system' and tools %}
        {%- set plain.messages = [{'role': 'system', 'content': message.content + '\n\n' + plain.system}] %}
    {%- elif message.role == 'tool' %}
        {%- set plain.results = plain.results + '<tool_response>\n' + message.content %}
        {%- set plain.results = plain.results + '\n</tool_response>\n' %}
        {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}
            {%- set plain.messages = plain.messages + [{'role': 'user', 'content': plain.results | trim}] %}
            {%- set plain.results = '' %}
        {%- endif %}
    {%- elif message.tool_calls %}
        {%- set plain.text = message.content or '' %}
        {%- for call in message.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n' %}
            {%- set plain.text = plain.text + '{"name": "' + call.function.name + '", "arguments": ' %}
            {%- set plain.text = plain.text + (given if given is string else given | tojson) %}
            {%- set plain.text = plain.text + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set plain.messages = plain.messages + [{'role': 'assistant', 'content': plain.text}] %}
    {%- else %}
        {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}
{%- set tools = none %}
""".lstrip()

_NAME, _ARGUMENTS = "probe_name", re.compile(r'\{\s*"probe_key":\s*"probe_value"\s*\}')
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_FUNCTION = {"name": _NAME, "description": "probe_description", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "A question."}


class CallFormat(NamedTuple):
    """Calls are written `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`."""

    opening: str
    middle: str
    between: str | None  # None, if the template takes only one call at a time
    closing: str

    def spelled(self, calls: Sequence[Call]) -> str:
        functions = [call["function"] for call in calls]
        parts = [
            each["name"] + self.middle + json.dumps(each["arguments"], ensure_ascii=False)
            for each in functions
        ]
        return self.opening + (self.between or "").join(parts) + self.closing


class ToolTemplate(NamedTuple):
    template: str
    calls: CallFormat
    without_tools: str  # the template for a conversation that has calls, but offers no tools any more


def tool_template(template: str, renderer: Callable[[str], Render]) -> ToolTemplate:
    """The template itself if it shows tools, calls and results, and otherwise one with the preamble."""
    without_tools = template if _shows_everything(renderer(template), []) else PREAMBLE + template
    if not _shows_everything(renderer(template), _TOOLS):
        template = PREAMBLE + template
    if not _shows_everything(render := renderer(template), _TOOLS):
        raise InputError("the model's chat template has no tools, and no system message to describe them in")
    if (calls := _call_format(partial(_answer, render))) is None:
        raise InputError(
            "the model's chat template does not write a tool call as a name and then a JSON object of "
            "arguments, which is the only way that is supported"
        )
    return ToolTemplate(template, calls, without_tools)


def _calling(count: int) -> dict[str, Any]:
    function = {"name": _NAME, "arguments": {"probe_key": "probe_value"}}
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _shows_everything(render: Render, tools: list[Tool]) -> bool:
    result = {"role": "tool", "name": _NAME, "tool_call_id": "call00000", "content": "probe_result"}
    with suppress(InputError):
        text = render([_QUESTION, _calling(1), result], True, tools)
        shows_tools = "probe_description" in text or not tools
        return shows_tools and "probe_value" in text and "probe_result" in text
    return False


def _answer(render: Render, count: int) -> str:
    """What stands in place of an answer's content when it makes this many calls; or nothing, if unclear."""
    plain = render([_QUESTION, {"role": "assistant", "content": "probe_answer"}], False, _TOOLS)
    before, _, after = plain.partition("probe_answer")
    whole = render([_QUESTION, _calling(count)], False, _TOOLS).rstrip()
    for start in (before, before.rstrip()):
        if whole.startswith(start) and whole.endswith(after.rstrip()):
            return whole.removeprefix(start).removesuffix(after.rstrip())
    return ""


def _call_format(answer: Callable[[int], str]) -> CallFormat | None:
    match _ARGUMENTS.split(answer(1)):
        case [head, closing] if head.count(_NAME) == 1 and _NAME not in closing:
            opening, middle = head.split(_NAME)
        case _:
            return None
    between = None
    with suppress(InputError):  # it refuses several calls
        if len(parts := _ARGUMENTS.split(answer(2))) == 3:
            between = parts[1].partition(_NAME)[0]
    return CallFormat(opening, middle, between, closing) if opening.strip() and middle else None
