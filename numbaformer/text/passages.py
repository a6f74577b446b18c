"""Cutting a long text into passages that each fit a model, at the best places that there are."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from numbaformer.text.sentences import split_sentences

Span: TypeAlias = tuple[int, int]
Count: TypeAlias = Callable[[list[str]], list[int]]
"""Gives each text's tokens."""

_LINE_BREAK = re.compile(r"[\r\n]")
_HEADING = re.compile(r"#{1,6} [^\n]*")  # in Markdown


def cut_into_passages(text: str, count: Count, room: int) -> list[Span]:
    """Each has at most `room` tokens. They are in order, and only white space lies outside them."""
    return (
        list(_Cutter(text, count, room).cut(_stripped(text, 0, len(text)), level=0)) if text.strip() else []
    )


def _after(pattern: str, text: str) -> list[int]:
    return [match.end() for match in re.finditer(pattern, text)]


def _after_sentences(text: str) -> list[int]:
    """The lines of a paragraph may only be wrapped, so their ends do not count."""
    text, ends, place = _LINE_BREAK.sub(" ", text), [], 0
    for sentence in split_sentences(text, "en"):
        if (start := text.find(sentence, place)) >= 0:
            ends.append(place := start + len(sentence))
    return ends


def _in_halves(text: str) -> list[int]:
    """Between two grapheme clusters, unless the whole text is one."""
    import regex

    middle = len(text) // 2
    nearby = [match.start() for match in regex.finditer(r"\X", text[: middle + 1])]
    return [nearby[-1] or middle]


# Where a text may be cut, the best first: after paragraphs, sentences, lines, clauses and words.
_PLACES: list[Callable[[str], list[int]]] = [
    partial(_after, r"\n[^\S\n]*\n|\u2029"),
    _after_sentences,
    partial(_after, r"\n"),
    partial(_after, r"[,;:]\s|[，；：、]"),
    partial(_after, r"\s+"),
    _in_halves,
]


class _Cutter:
    def __init__(self, text: str, count: Count, room: int) -> None:
        self.text, self.count, self.room = text, count, room

    def cut(self, span: Span, level: int) -> Iterator[Span]:
        """Neighbouring parts are joined while they fit, and one that is too long is cut at the next level."""
        start, end = span
        places = _PLACES[min(level, len(_PLACES) - 1)](self.text[start:end])
        edges = [start, *(start + place for place in places), end]
        parts = [part for a, b in pairwise(edges) if (part := _stripped(self.text, a, b))[0] < part[1]]
        parts = self._with_headings_joined(parts) if level == 0 else parts

        joined, total = list[Span](), 0
        for part, size in zip(parts, self.count([self.text[a:b] for a, b in parts]), strict=True):
            if joined and total + size > self.room:
                yield from self._fitting(joined)
                joined, total = [], 0
            if size > self.room and part[1] - part[0] > 1:
                yield from self.cut(part, level + 1)
            else:
                joined.append(part)
                total += size
        yield from self._fitting(joined)

    def _fitting(self, parts: list[Span]) -> Iterator[Span]:
        """The parts as one passage, unless what lies between them takes tokens too, and makes it too long."""
        while parts:
            kept = len(parts)
            while kept > 1 and self.count([self.text[parts[0][0] : parts[kept - 1][1]]])[0] > self.room:
                kept -= 1 + kept // 8
            yield parts[0][0], parts[kept - 1][1]
            parts = parts[kept:]

    def _with_headings_joined(self, paragraphs: list[Span]) -> list[Span]:
        """A heading goes with what follows it."""
        found, is_open = list[Span](), False
        for start, end in paragraphs:
            found.append((found.pop()[0] if is_open else start, end))
            is_open = bool(_HEADING.fullmatch(self.text, start, end))
        return found


def _stripped(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    return end - len(part.lstrip()), start + len(part.rstrip())
