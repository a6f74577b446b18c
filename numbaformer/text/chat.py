"""A message laid out as an instruction-tuned checkpoint expects it."""

import re
from functools import lru_cache

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer

_MESSAGE = "\ue000message\ue001"  # stands in for the user's text, which must never become special tokens


def chat_prompt(tokenizer: Tokenizer, template: str | None, message: str) -> list[int]:
    """The ids of one turn by the user, up to where the answer starts."""
    if not isinstance(template, str):
        raise InputError("this model has no chat template: give it the start of a text, without --chat")
    special = tokenizer.special_tokens
    names = {index: name for name, index in special.items()}
    opening = [names.get(index, "") for index in tokenizer.frame([])[0]]
    layout = _render(template, "".join(opening[:1]), "</s>" if "</s>" in special else "")
    parts = re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", layout)
    ids: list[int] = []
    for place, part in enumerate(parts):
        ids += (
            [special[part]]
            if place % 2
            else tokenizer.encode(part.replace(_MESSAGE, message), special_tokens=False)
        )
    return ids


@lru_cache(maxsize=8)
def _render(template: str, start: str, end: str) -> str:
    """In a sandbox, where a template can lay out text and nothing else."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    try:
        layout = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
        messages = [{"role": "user", "content": _MESSAGE}]
        return layout.render(messages=messages, add_generation_prompt=True, bos_token=start, eos_token=end)
    except Exception as error:  # a template may raise anything
        raise InputError(f"the model's chat template cannot be used: {error}") from None
