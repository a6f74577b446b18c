"""One spelling for each text, and the strings that are no text."""

import re
import unicodedata

from numbaformer.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")


def composed(text: str) -> str:
    """The text with each accent joined to its letter (NFC), however it was saved."""
    return unicodedata.normalize("NFC", text)


def check_characters(text: str, place: str) -> None:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InputError(
            f"character {found.end()} of {place} is not valid Unicode: it is half of a surrogate pair"
        )
