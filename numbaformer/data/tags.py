"""BIO tags, the other schemes that are read as BIO, and the entities that tags mark."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

OUTSIDE = "O"

_PREFIXES = {"B": "B", "S": "B", "U": "B", "I": "I", "M": "I", "E": "I", "L": "I"}  # BIOES and its kin

Mark: TypeAlias = tuple[int, int, str]
"""Where a word or an entity starts and ends in its text, and its BIO tag."""
Sentence: TypeAlias = tuple[str, list[Mark]]
"""A text and its marks, in order. What no mark covers is outside every entity."""


class Scheme(NamedTuple):
    """How a file spells its tags."""

    is_bio: bool
    has_outside: bool

    @classmethod
    def of(cls, tags: Sequence[str]) -> "Scheme":
        inside = [tag for tag in tags if as_bio(tag) != OUTSIDE and tag not in ("-", "_")]
        prefixed = sum(as_bio(tag) is not None for tag in inside)
        return cls(2 * prefixed >= len(inside), any(as_bio(tag) == OUTSIDE for tag in tags))

    def reads(self, tag: str) -> bool:
        if self.is_bio:
            return as_bio(tag) is not None or tag in ("-", "_")
        return bool(tag.strip()) and not tag.strip().lstrip("-").isdecimal()

    def as_bio(self, tags: Sequence[str], place: str) -> list[str]:
        """Neighbours of one plain type are one entity. Without `O`, as with parts of speech, none are."""
        found: list[str] = []
        for i, tag in enumerate(map(str.strip, tags)):
            if not self.reads(tag):
                numbers = ". Numbers do not say where an entity begins: give their names" * tag.isdecimal()
                raise InputError(f"{place} has {tag!r:.40}, which is not a BIO tag such as B-PER{numbers}")
            if self.is_bio or as_bio(tag) == OUTSIDE:
                found.append(as_bio(tag) or OUTSIDE)
            else:
                found.append(f"{'I' if self.has_outside and i and found[-1][2:] == tag else 'B'}-{tag}")
        return found


@lru_cache(maxsize=4096)
def as_bio(tag: str) -> str | None:
    """`O`, `B-type` or `I-type`, or None if this is no such tag."""
    tag = composed(tag.strip())
    if parts := re.fullmatch(r"([BSUIMEL])(?:[-_](.*))?", tag, re.IGNORECASE):
        return f"{_PREFIXES[parts[1].upper()]}-{parts[2] or '_'}"
    if parts := re.fullmatch(r"(.+)[-_]([BI])", tag):
        return f"{parts[2]}-{parts[1]}"
    return OUTSIDE if tag.upper() == OUTSIDE else None


def of_words(words: Sequence[str], tags: Sequence[str]) -> Sentence:
    words, marks, start = list(map(composed, words)), list[Mark](), 0
    for word, tag in zip(words, tags, strict=True):
        marks.append((start, start + len(word), composed(tag)))
        start += len(word) + 1
    return " ".join(words), marks


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, its first word and the word after its last. A stray `I-` begins one."""
    found: list[tuple[str, int, int]] = []
    for place, tag in enumerate(tags):
        if tag.startswith("I-") and found and (found[-1][0], found[-1][2]) == (tag[2:], place):
            found[-1] = tag[2:], found[-1][1], place + 1
        elif tag != OUTSIDE:
            found.append((tag[2:], place, place + 1))
    return found


def entity_spans(marks: Sequence[Mark]) -> list[Mark]:
    """Where each entity starts and ends in the text, and its type."""
    found = entities([tag for _, _, tag in marks])
    return [(marks[first][0], marks[stop - 1][1], kind) for kind, first, stop in found]
