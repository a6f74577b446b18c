"""Grammars, which say what a whole answer may be. llguidance compiles them for a vocabulary."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text. UTF-8 never has this byte
_KEPT_VOCABULARIES, _KEPT_GRAMMARS = 4, 32
_MOST_BRANCHES = 10_000  # of the parser at one place. Each optional key of an object takes eight


class GrammarError(InputError):
    """An answer cannot be held to this schema, pattern or list of choices."""


class Lark(NamedTuple):
    """A grammar in llguidance's dialect of Lark, with a rule named `start`."""

    text: str
    name: str = "the grammar"  # for messages
    drops_space: bool = False  # whether a space at the very start is no part of the answer


class Vocabulary:
    """A tokenizer as llguidance reads it. Its end token is an id that the tokenizer lacks, and is unused."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = tokenizer.vocab_size, None
        self.tokens = [
            piece if piece and not piece.startswith(_SPECIAL) else _SPECIAL + b"<[%d]>" % index
            for index, piece in enumerate([*tokenizer.token_bytes, b""])
        ]
        self.compiled: Any = None
        llguidance = import_llguidance()
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, as they would be cut in the middle of a text."""
        # A tokenizer may put a space before a text. So it may be read after a digit, and from its end.
        for before in ("", "0"):
            ids, length = self._tokenizer.encode(before + text.decode(), special_tokens=False), 0
            start = len(ids)
            while start and length < len(text):
                start -= 1
                length += len(self.tokens[ids[start]])
            if b"".join(self.tokens[token] for token in ids[start:]) == text:
                return ids[start:]
        return list(self.compiled.greedy_tokenize(text.decode())) if self.compiled else []


class Grammar:
    """A grammar that is compiled for one tokenizer. Any number of requests may share it."""

    def __init__(self, lark: Lark, tokenizer: Tokenizer) -> None:
        self.lark, self.token_bytes = lark, tokenizer.token_bytes
        self._start = _compile(lark, _vocabulary(tokenizer))

    def matcher(self) -> Any:
        """A new `LLMatcher`, at the start of an answer."""
        return self._start.deep_copy()


_vocabulary = lru_cache(_KEPT_VOCABULARIES)(Vocabulary)


@lru_cache(_KEPT_GRAMMARS)
def _compile(lark: Lark, vocabulary: Vocabulary) -> Any:
    llguidance = import_llguidance()
    grammar = llguidance.LLMatcher.grammar_from_lark(lark.text)
    limits = llguidance.LLParserLimits(max_items_in_row=_MOST_BRANCHES, verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary.compiled, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise refusal(lark.name, matcher.get_error())
    return matcher


def import_llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise GrammarError(
            'a schema, a regex or choices need the structured extra: run pip install ".[structured]" in '
            "numbaformer's folder"
        ) from None
    return llguidance


def refusal(name: str, error: str) -> GrammarError:
    """llguidance's reason, without its places in the Lark text, which the user has never seen."""
    reason = re.split(r"\n +\d+ \| ", error)[0].rpartition("\nerror: ")[2]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    reason = reason.replace("<non-verbose/>", "")
    if reason.startswith("oneOf"):
        reason = "one value may match several schemas of a oneOf: use anyOf"
    return GrammarError(f"{name} is not supported: {' '.join(reason.split()):.300}")
