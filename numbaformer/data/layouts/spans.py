"""Entities as offsets into a text, as spaCy, doccano, Prodigy and Label Studio write them."""

from collections import Counter
from typing import Any

from numbaformer.data.table import CellError
from numbaformer.data.tags import Mark, Sentence
from numbaformer.text.unicode import composed

_KEYS = ("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "labels", "entity")


def of_spans(text: str, spans: list[Any], left_out: Counter[tuple[str, str]]) -> Sentence:
    kept = [span for span in spans if not isinstance(span, dict) or span.get("answer", "accept") == "accept"]
    if len(kept) < len(spans):
        left_out["span(s)", "they were rejected"] += len(spans) - len(kept)
    marks: list[Mark] = []
    for start, end, kind in sorted(_span(span, text) for span in kept):
        if not (entity := text[start:end]).strip():
            raise CellError(f"a span of nothing but white space, from {start} to {end}")
        start, end = end - len(entity.lstrip()), start + len(entity.rstrip())
        mark = len(composed(text[:start])), len(composed(text[:end])), f"B-{composed(kind)}"
        if marks and mark == marks[-1]:
            continue
        if marks and mark[0] < marks[-1][1]:
            raise CellError(f"entities that overlap at {start}, but a tagger gives a word one tag")
        marks.append(mark)
    return composed(text).rstrip(), marks


def _span(span: Any, text: str) -> Mark:
    parts, quoted = span, None
    if isinstance(span, dict):
        parts = [next((span[key] for key in usual if key in span), None) for usual in _KEYS]
        quoted = span.get("text")
    match parts:
        case [int(start), int(end), str(kind) | [str(kind)], *_] if 0 <= start < end and kind.strip():
            if isinstance(quoted, str):
                start, end = _checked(text, start, end, quoted)
            if end <= len(text):
                return start, end, kind.strip()
    raise CellError(
        f"{span!r:.80}, which is not a start, an end and a type within its {len(text)} characters"
    )


def _checked(text: str, start: int, end: int, quoted: str) -> tuple[int, int]:
    """A browser counts UTF-16's units, of which an emoji has two. The span's text tells which is meant."""
    units = text.encode("utf-16-le")
    first, last = (len(units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (start, end))
    for offsets in ((start, end), (first, last)):
        if _words(text[slice(*offsets)]) == _words(quoted):
            return offsets
    raise CellError(
        f"a span of {quoted!r:.40}, but from {start} to {end} its text has {text[start:end]!r:.40}"
    )


def _words(text: str) -> list[str]:
    return composed(text).replace("\\n", " ").split()  # Label Studio escapes a line break in a span
