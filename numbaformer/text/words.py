"""Cutting raw text into the words that a tagger labels."""

import re

from numbaformer.text.vocabulary import MARKS

# Chinese and Japanese put no spaces between words, so each character stands alone.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_SYMBOLS = "\u20a0-\u20cf\u2190-\u2bff\U0001f000-\U0001faff"  # currencies, arrows and emoji
_LETTER = f"[^\\s{MARKS}{UNSPACED}{_SYMBOLS}]"
_WORD = re.compile(
    r"https?://[!-~]*[\w/]"
    r"|['’](?:s|re|ve|ll|d|m|t)\b"
    f"|[@#](?:{_LETTER}|_)+"
    f"|{_LETTER}+"
    r"|\S",
    re.ASCII,
)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends. A punctuation mark is a word, and so is an ending such as 's."""
    spaced = re.sub(r"\s", " ", text)
    return [match.span() for match in _WORD.finditer(spaced)]
