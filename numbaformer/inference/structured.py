"""The options `schema`, `regex` and `choices`, each as a grammar.

Many vocabularies join a space to a first word, and a model writes badly without it. So each of these grammars
lets one space come first, which is then left out of the answer.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from numbaformer.inference.grammar import Grammar, GrammarError, Lark, import_llguidance
from numbaformer.inference.json_schema import MOST_CHARACTERS, checked_schema
from numbaformer.text.json_style import JsonStyle
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.text.unicode import check_characters

GRAMMAR_OPTIONS = "schema", "regex", "choices", "grammar"
_LONGEST_REGEX, _MOST_CHOICES = 10_000, 10_000


def grammar_of(options: Mapping[str, Any], tokenizer: Tokenizer, style: JsonStyle) -> Grammar | None:
    """The one that these options of prediction ask for, if any."""
    given = [name for name in GRAMMAR_OPTIONS if name in options]
    if not given:
        return None
    if len(given) > 1:
        raise GrammarError(f"give only one of {' and '.join(given)}")
    if "schema" in options:
        lark = _of_schema(options["schema"], tokenizer, style)
    elif "regex" in options:
        lark = _of_regex(options["regex"])
    elif "choices" in options:
        lark = _of_choices(options["choices"], tokenizer)
    elif not isinstance(lark := options["grammar"], Lark):
        raise GrammarError(
            f"grammar must be a Lark object, not {lark!r:.40}: give a schema, regex or choices"
        )
    return Grammar(lark, tokenizer)


def _of_schema(given: Any, tokenizer: Tokenizer, style: JsonStyle) -> Lark:
    """With its first separator the model chooses a spacing, and from then on all the others are forced."""
    schema = checked_schema(given)
    _check_spelling(schema.literals(), tokenizer, "the schema")
    rules = [f"{spacing}: {schema.rule(spacing, style)}" for spacing in style.spacings]
    start = f'start: " "? ({" | ".join(style.spacings)})'
    return Lark("\n".join([start, *rules]), "the schema", drops_space=True)


def _of_regex(regex: Any) -> Lark:
    if not isinstance(regex, str) or not regex:
        raise GrammarError(f"regex must be a pattern, not {regex!r:.80}")
    if len(regex) > _LONGEST_REGEX:
        raise GrammarError(f"the regex has {len(regex):,} characters, and may have {_LONGEST_REGEX:,}")
    check_characters(regex, "the regex")
    rules = [
        "start: TEXT",
        'TEXT: (" " MATCH) | (MATCH & ~/ (?s:.*)/)',  # a match that begins with a space gets one more
        f"MATCH: /{import_llguidance().regex_to_lark(regex, 'd')}/",
    ]
    return Lark("\n".join(rules), "the regex", drops_space=True)


def _of_choices(choices: Any, tokenizer: Tokenizer) -> Lark:
    is_list = isinstance(choices, list | tuple) and len(choices) > 0
    if not is_list or not all(isinstance(each, str) and each for each in choices):
        raise GrammarError(f"choices must be a list of texts that are not empty, not {choices!r:.80}")
    if len(choices) > _MOST_CHOICES or sum(map(len, choices)) > MOST_CHARACTERS:
        raise GrammarError(
            f"there may be {_MOST_CHOICES:,} choices, of {MOST_CHARACTERS:,} characters in all"
        )
    _check_spelling(choices, tokenizer, "the choices")
    texts = [f" {each}" for each in choices] + [each for each in choices if not each.startswith(" ")]
    alternatives = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    return Lark(f"start: TEXT\nTEXT: {alternatives}", "the list of choices", drops_space=True)


def _check_spelling(texts: Iterable[str], tokenizer: Tokenizer, name: str) -> None:
    """A choice that the model cannot write would silently never be chosen."""
    characters = "".join(dict.fromkeys("".join(texts)))
    check_characters(characters, name)
    if tokenizer.unknown_id is None:
        return
    for character, ids in zip(characters, tokenizer.encode_batch(list(characters)), strict=True):
        if tokenizer.unknown_id in ids:
            raise GrammarError(f"this model's vocabulary cannot write {character!r}, which is in {name}")
