"""Cutting raw text into the words that a tagger labels."""

import re
import unicodedata

from numbaformer.text.lines import composed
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
    """Where each word starts and ends. A punctuation mark is a word, and so is an ending such as 's.

    The words are those of the composed text, and the places are in `text` as it is.
    """
    whole = composed(text)
    places = range(len(text) + 1) if whole == text else _places_before_composing(text)
    return [(places[word.start()], places[word.end()]) for word in _WORD.finditer(re.sub(r"\s", " ", whole))]


def _places_before_composing(text: str) -> list[int]:
    """For each character of the composed text, and for its end, the place in `text`."""
    places, start = list[int](), 0
    for stop in range(1, len(text) + 1):
        letter, following = composed(text[start:stop]), composed(text[stop : stop + 1])
        joins = following and (
            unicodedata.combining(following[0]) or composed(letter + following) != letter + following
        )
        if not joins:
            places += [start, *(max(start, stop - back) for back in range(len(letter) - 1, 0, -1))]
            start = stop
    return [*places, len(text)]
