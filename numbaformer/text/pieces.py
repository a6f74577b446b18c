"""Tokens as people can read them."""

from collections.abc import Sequence
from itertools import zip_longest

from numbaformer.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what a decoder gives for a part of a character
_SHOWN = 40  # tokens of an example
_LONGEST_RUN = 12  # tokens; a character has up to 4 bytes, but a token may end one and begin the next


def token_names(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Each token's text, without the space before a word. Parts of a character are `好 1/2` and `好 2/2`."""
    special = {index: name for name, index in tokenizer.special_tokens.items()}
    names: list[str] = []
    while (start := len(names)) < len(ids):
        runs = (ids[start : start + count] for count in range(1, _LONGEST_RUN + 1))
        run = next((run for run in runs if _BROKEN not in tokenizer.decode(run)), ids[start : start + 1])
        text = special.get(run[0]) or tokenizer.decode(run)
        text = text.strip(" ") or text or " "  # a decoder may drop a first space
        names += [text] if len(run) == 1 else [f"{text} {i + 1}/{len(run)}" for i in range(len(run))]
    return names


def shown(tokenizer: Tokenizer, ids: Sequence[int], notes: Sequence[str] = ()) -> str:
    """The first tokens on one line, each followed by its note if it has one."""
    names = token_names(tokenizer, list(map(int, ids[:_SHOWN])))
    names = [name if name.isprintable() and name.strip() else repr(name) for name in names]
    noted = [f"{name}/{note}" if note else name for name, note in zip_longest(names, notes[: len(names)])]
    return " ".join([*noted, "…"] if len(ids) > _SHOWN else noted)
