"""A conversation laid out as an instruction-tuned checkpoint expects it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import check_characters

if TYPE_CHECKING:
    from jinja2 import Template

Message = dict[str, str]  # its `role` and its `content`

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)

_BREAK = "\ud800"  # no text holds it; it keeps a control token that a message spells from being one
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def checked_messages(messages: Any, place: str = "the conversation") -> list[Message]:
    """Content may be a list of parts of text, as in OpenAI's API."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f'{place} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}]')
    found = []
    for number, message in enumerate(messages, 1):
        where = f"message {number} of {place}"
        if not isinstance(message, Mapping) or str(message.get("role")).casefold() not in _ROLES:
            raise InputError(f"{where} needs a role of system, user or assistant, but is {message!r:.80}")
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) or message.get("tool_calls"):
            raise InputError(f"{where} must have text as its content, and no tool_calls")
        check_characters(content, where)
        found.append({"role": _ROLES[message["role"].casefold()], "content": content})
    return found


class ChatLayout:
    """A chat template. `variables` name special tokens. A message stays text, whatever tokens it spells."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, variables: Mapping[str, Any]) -> None:
        if not isinstance(template, str):
            raise InputError("this model has no chat template: give it the start of a text, without --chat")
        self._tokenizer, self._template, self._variables = tokenizer, template, variables
        self._special = tokenizer.special_tokens
        names = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._control = re.compile(f"({names or '(?!)'})")

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids up to where the next answer starts."""
        return self._encode(self._render(messages, True))

    def answered(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """The ids of the last message's prompt, and those that follow them."""
        before, whole = self._render(messages[:-1], True), self._render(messages, False)
        prompt, ids = self._encode(before), self._encode(whole)
        if ids[: len(prompt)] == prompt:
            return prompt, ids[len(prompt) :]
        rest = whole[len(before) :] if whole.startswith(before) else self._guarded(messages[-1]["content"])
        return prompt, self._encode(rest)

    def _guarded(self, text: str) -> str:
        return self._control.sub(lambda token: _BREAK.join(token[0]), text)

    def _render(self, messages: Sequence[Message], asks: bool) -> str:
        guarded = [{**each, "content": self._guarded(each["content"])} for each in messages]
        try:
            return _compiled(self._template).render(
                messages=guarded, tools=None, documents=None, add_generation_prompt=asks, **self._variables
            )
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
