"""A conversation laid out as an instruction-tuned checkpoint expects it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.tool_templates import ToolTemplate, tool_template
from numbaformer.text.tools import Tool, checked_calls
from numbaformer.text.unicode import check_characters

if TYPE_CHECKING:
    from jinja2 import Template

Message = dict[str, Any]
"""Its `role`, its `content`, any `tool_calls`, any other text such as a `name`, and `_PRIVATE` keys."""

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)

_BREAK = "\ud800"  # no text holds it; it keeps a control token that a message spells from being one
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TOOLS = "offered_tools"  # a conversation's tools are on its first message, so that any start of it has them
_PRIVATE = "weight", "content_parts", _TOOLS  # a message's keys that no template sees
_RESERVED = re.compile(r"messages|tools|add_generation_prompt|self|(bos|eos|unk|sep|pad|cls|mask)_token")


def checked_messages(messages: Any, place: str = "the conversation") -> list[Message]:
    """Content may be a list of parts of text, as in OpenAI's API. Each part then starts a line."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f'{place} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}]')
    return [_checked(each, f"message {number} of {place}") for number, each in enumerate(messages, 1)]


def _checked(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping) or str(message.get("role")).casefold() not in _ROLES:
        shown = {"role": message.get("role"), **message} if isinstance(message, Mapping) else message
        raise InputError(f"{where} needs a role of system, user, assistant or tool, but is {shown!r:.80}")
    role, calls = _ROLES[message["role"].casefold()], message.get("tool_calls")
    if message.get("function_call") or (calls and role != "assistant"):
        raise InputError(f"{where} has a call, which belongs among the tool_calls of an assistant's message")
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
    else:
        parts = [] if calls and content is None else [content]
    if not all(isinstance(part, str) for part in parts):
        raise InputError(f"{where} must have text as its content")
    found: Message = _texts(message) | {"role": role, "content": "\n".join(map(str, parts))}
    for text in found.values():
        check_characters(text, where)
    if calls:
        found["tool_calls"] = checked_calls(calls, where)
    if message.get("weight") == 0:
        found["weight"] = 0
    if len(parts) > 1:
        found["content_parts"] = parts
    return found


def _texts(message: Mapping[str, Any]) -> dict[str, str]:
    """The fields of text that a template may read."""
    others = *_PRIVATE, "tool_calls"
    return {key: value for key, value in message.items() if isinstance(value, str) and key not in others}


def with_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation, in which these `checked_tools` are offered."""
    return [{**messages[0], _TOOLS: list(tools)}, *messages[1:]] if tools else list(messages)


def offered_tools(messages: Sequence[Message]) -> list[Tool]:
    return list(messages[0].get(_TOOLS, ())) if messages else []


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(_TOOLS in message or "tool_calls" in message for message in messages)


def count_characters(message: Message) -> int:
    texts = [text for key, text in _texts(message).items() if key != "role"]
    texts += [str(message[key]) for key in (_TOOLS, "tool_calls") if key in message]
    return sum(map(len, texts))


def checked_variables(variables: Any) -> dict[str, Any]:
    """A caller's variables for a template, as plain JSON values."""
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        example = '{"enable_thinking": false}'
        raise InputError(
            f"template_variables must map names to values, as {example} does, not {variables!r:.60}"
        )
    try:
        text = json.dumps(dict(variables), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"template_variables must hold only what JSON can: {error}") from None
    check_characters(text, "template_variables")
    if reserved := list(filter(_RESERVED.fullmatch, variables)):
        raise InputError(f"template_variables cannot set {reserved[0]}, which the model's own layout decides")
    return dict(json.loads(text))


class ChatLayout:
    """A chat template. `variables` name special tokens. A message stays text, whatever tokens it spells."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, variables: Mapping[str, Any]) -> None:
        if not isinstance(template, str):
            raise InputError("this model has no chat template: give it the start of a text, without --chat")
        self._tokenizer, self._template, self._variables = tokenizer, template, variables
        self._special = tokenizer.special_tokens
        names = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._control = re.compile(f"({names or '(?!)'})")
        cuts = [(name, at) for name in self._special for at in range(1, len(name))]
        self._control_starts = tuple({name[:at] for name, at in cuts})
        self._control_ends = tuple({name[at:] for name, at in cuts})

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        """The ids up to where the next answer starts. The caller's `checked_variables` stay text too."""
        return self._encode(self._render(messages, True, variables))

    def text(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """What `prompt` would tokenise."""
        return self._render(messages, True, variables).replace(_BREAK, "")

    def answered(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """The ids of the last message's prompt, and those that follow them."""
        before, whole = self._render(messages[:-1], True), self._render(messages, False)
        prompt, ids = self._encode(before), self._encode(whole)
        if ids[: len(prompt)] == prompt:
            return prompt, ids[len(prompt) :]
        if whole.startswith(before):
            return prompt, self._encode(whole[len(before) :])
        return prompt, self._encode(self._written(self._guarded_message(messages[-1])))

    @cached_property
    def tool_template(self) -> ToolTemplate:
        """For a conversation that `uses_tools`."""
        return tool_template(self._template, lambda template: partial(self._render_with, template, {}))

    def _written(self, answer: Message) -> str:
        """What a model writes for an answer."""
        calls = self.tool_template.calls.spelled(answer["tool_calls"]) if "tool_calls" in answer else ""
        return "\n".join(filter(None, (answer["content"], calls)))

    def _guarded(self, text: str) -> str:
        return self._control.sub(lambda token: _BREAK.join(token[0]), text)

    def _guarded_value(self, value: Any) -> Any:
        """A template may join short values, so even a part of a control token is guarded."""
        if isinstance(value, list):
            return list(map(self._guarded_value, value))
        if isinstance(value, dict):
            return {self._guarded_value(key): self._guarded_value(each) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        before = _BREAK if value.startswith(self._control_ends) else ""
        after = _BREAK if value.endswith(self._control_starts) else ""
        return before + self._guarded(value) + after

    def _guarded_message(self, message: Message) -> Message:
        others = {key: text for key, text in _texts(message).items() if key not in ("role", "content")}
        if "tool_calls" in message:
            others["tool_calls"] = message["tool_calls"]
        content = self._guarded(message["content"])
        return {"role": message["role"], "content": content, **self._guarded_value(others)}

    def _render(self, messages: Sequence[Message], asks: bool, given: Mapping[str, Any] | None = None) -> str:
        template, tools = self._template, offered_tools(messages)
        if uses_tools(messages):
            template = self.tool_template.template if tools else self.tool_template.without_tools
        return self._render_with(template, given or {}, messages, asks, tools)

    def _render_with(
        self,
        template: str,
        given: Mapping[str, Any],
        messages: Sequence[Message],
        asks: bool,
        tools: list[Tool],
    ) -> str:
        try:
            variables = self._guarded_value({"documents": None, **given, "tools": tools or None})
            variables |= self._variables
            variables["messages"] = list(map(self._guarded_message, messages))
            return _compiled(template).render(variables, add_generation_prompt=asks)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the model's chat template cannot be used: {error}") from None

    def _encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._tokenizer.encode_with_control_tokens(text)
        ids: list[int] = []
        for place, part in enumerate(self._control.split(text)):
            plain = part.replace(_BREAK, "")
            ids += [self._special[part]] if place % 2 else self._tokenizer.encode(plain, special_tokens=False)
        return ids


@lru_cache(maxsize=8)
def _compiled(template: str) -> "Template":
    """With what transformers offers a template, in a sandbox where it can lay out text and nothing else."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def fail(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=fail, strftime_now=lambda how: datetime.now().strftime(how))
    # The tag `generation` only marks the answers, for training.
    marks = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
    return environment.from_string(
        marks.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    )
