"""One spelling for each text, and the strings that are no text."""

import re
import unicodedata
from collections.abc import Sequence

from numbaformer.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_MARKS = 30  # Unicode's own limit on a run of combining marks


def composed(text: str) -> str:
    """The text with each accent joined to its letter (NFC), however it was saved."""
    return unicodedata.normalize("NFC", text)


def places_before_composing(text: str) -> Sequence[int]:
    """For each character of the composed text, and for its end, the place in `text`."""
    if unicodedata.is_normalized("NFC", text):
        return range(len(text) + 1)
    places, start = list[int](), 0
    for stop in range(1, len(text) + 1):
        letter, following = composed(text[start:stop]), composed(text[stop : stop + 1])
        joins = following and (
            unicodedata.combining(following[0]) or composed(letter + following) != letter + following
        )
        if not joins or stop - start > _MOST_MARKS:
            # Marks that found no composed form stay behind their letter, so they are counted from its end.
            marks = [max(start, stop - back) for back in range(len(letter) - 1, 0, -1)]
            places += [start, *marks]
            start = stop
    return [*places, len(text)]


def check_characters(text: str, place: str) -> None:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InputError(
            f"character {found.end()} of {place} is not valid Unicode: it is half of a surrogate pair"
        )
