"""A message laid out as an instruction-tuned checkpoint expects it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_BREAK = "\ud800"  # no text holds it; it keeps a control token that a message spells from being one


def chat_prompt(
    tokenizer: Tokenizer, template: str | None, variables: Mapping[str, Any], message: str
) -> list[int]:
    """The ids of one turn by the user, up to where the answer starts. `variables` name special tokens."""
    if not isinstance(template, str):
        raise InputError("this model has no chat template: give it the start of a text, without --chat")
    special = tokenizer.special_tokens
    control = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
    guarded = control.sub(lambda token: _BREAK.join(token[0]), message)
    try:
        messages = [{"role": "user", "content": guarded}]
        text = _compiled(template).render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **variables
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"the model's chat template cannot be used: {error}") from None
    if guarded == message:
        return tokenizer.encode_with_control_tokens(text)
    ids: list[int] = []
    for place, part in enumerate(control.split(text)):
        ids += (
            [special[part]] if place % 2 else tokenizer.encode(part.replace(_BREAK, ""), special_tokens=False)
        )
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
