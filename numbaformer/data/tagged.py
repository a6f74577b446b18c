"""Tagged sentences, from a row for each word, or from records of lists or of spans."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from numbaformer.data.columns import find_column, has_usual_header, is_text_name, parse_columns
from numbaformer.data.labels import as_list
from numbaformer.data.readers import conll, read_table
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading, paths_of, rows_of
from numbaformer.data.table import Table, all_rows, tabulate
from numbaformer.data.tags import Mark, Scheme, Sentence, of_words
from numbaformer.data.word_rows import TAG_NAMES, WORD_NAMES, word_sentences
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

_SAMPLE = 1000  # records


def read_tagged(data: Data, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    """The sentences of each file in turn. In memory, a sentence may be a list of words and a list of tags."""
    paths = paths_of(data)
    tables = (read_table(path, reading.encoding, conll.FORMAT) for path in paths or ())
    for table in tables if paths else [tabulate("the data", enumerate(rows_of(data), 1))]:
        has_lists = any(
            as_list(cell) is not None for row in table.rows[:3][-2:] for cell in row.cells if cell[2:]
        )
        has_lists = has_lists or any(
            isinstance(cell, list) for row in table.rows[:1] for cell in _stored(row)
        )
        for sentence in (
            (_records if has_lists else word_sentences)(table, reading, report) if table.rows else ()
        ):
            if sentence[0]:
                report.rows += 1
                yield sentence
    if not report.rows:
        raise InputError(f"there are no tagged words in {' and '.join(paths or ['the data'])}")


def _stored(row: Any) -> Sequence[Any]:
    return list(row.stored.values()) if isinstance(row.stored, dict) else row.stored or ()


def _records(table: Table, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    """A sentence a row: its words and their tags, or its text and the spans of its entities."""
    names, top = table.names, table.rows[0].cells
    is_header = not any(as_list(cell) is not None for cell in top) or has_usual_header(table.rows)
    if names is None and (is_header if reading.header is None else reading.header):
        names, table = [cell.strip() for cell in top], table._replace(rows=table.rows[1:])
    text_at, tags_at = _find_columns(table, names, len(top), reading)
    report.columns = [names[i] if names else str(i + 1) for i in (text_at, tags_at)]
    sample = (as_list(row.cells[tags_at]) or () for row in table.rows[:_SAMPLE] if row.cells[tags_at:])
    scheme = Scheme.of([str(tag) for tags in sample for tag in tags if not isinstance(tag, list | dict)])
    for row in all_rows(table):
        cells, place = row.cells + [""] * len(top), f"row {row.number} of {table.origin}"
        text, tags = cells[text_at], as_list(cells[tags_at] or "[]")
        words = as_list(text)
        if tags is not None and words is None and all(isinstance(tag, list | dict) for tag in tags):
            # Offsets count the characters of the text as it is stored, carriage returns too.
            text = next(
                (c for c in _stored(row) if isinstance(c, str) and c.replace("\r\n", "\n") == text), text
            )
            yield _of_spans(text, tags, place)
            continue
        words = text.split() if words is None else words
        if tags is None or len(words) != len(tags):
            raise InputError(f"{place} is not a list of words and a list of as many tags")
        yield of_words([str(word).strip(" ") for word in words], scheme.as_bio(list(map(str, tags)), place))


def _find_columns(table: Table, names: list[str] | None, width: int, reading: Reading) -> list[int]:
    if reading.columns is not None:
        return [find_column(parts[0], names, width, table) for parts in parse_columns(reading.columns, 2)]
    folded = [name.casefold() for name in names or [""] * width]
    filled = [
        [row.cells[i] for row in table.rows[:_SAMPLE] if "".join(row.cells[i : i + 1])] for i in range(width)
    ]
    lists = [
        i for i, cells in enumerate(filled) if cells and all(as_list(cell) is not None for cell in cells)
    ]
    words = [i for i in lists if folded[i] in WORD_NAMES and not filled[i][0].startswith("[{")]
    texts = [i for i in range(width) if i not in lists and (is_text_name(folded[i]) or folded[i] == "data")]
    tags = [i for i in lists if i not in words and re.search("ner|entit|span", folded[i])]
    tags = tags or [i for i in lists if folded[i] in TAG_NAMES] or [i for i in lists if i not in words]
    if width == 2 and lists == [0, 1] and not words:
        return lists
    if len(tags) == 1 and (found := words or texts or [1 - tags[0]] * (width == 2)):
        has_spans = any(cell.startswith(("[[", "[{")) for cell in filled[tags[0]])
        return [(texts if has_spans and texts else found)[0], tags[0]]
    offered = ", ".join(names or map(str, range(1, width + 1)))
    raise InputError(
        f"it is not clear which columns of {table.origin} ({offered:.200}) hold the words and the tags: "
        "give --columns WORDS,TAGS"
    )


def _of_spans(text: str, spans: list[Any], place: str) -> Sentence:
    marks: list[Mark] = []
    for start, end, kind in sorted(_span(span, len(text), place) for span in spans):
        if not (entity := text[start:end]).strip():
            raise InputError(f"{place} marks nothing but white space, from {start} to {end}")
        start, end = end - len(entity.lstrip()), start + len(entity.rstrip())
        mark = len(composed(text[:start])), len(composed(text[:end])), f"B-{composed(kind)}"
        if marks and mark[0] < marks[-1][1] and mark != marks[-1]:
            raise InputError(
                f"{place} has entities that overlap at {start}, but a tagger gives a word one tag"
            )
        marks += [mark] * (mark not in marks[-1:])
    return composed(text).rstrip(), marks


def _span(span: Any, length: int, place: str) -> tuple[int, int, str]:
    """As spaCy, doccano, Prodigy and Label Studio write one."""
    parts = span
    if isinstance(span, dict):
        keys = (
            ("start", "start_offset", "begin"),
            ("end", "end_offset"),
            ("label", "type", "labels", "entity"),
        )
        parts = [next((span[key] for key in usual if key in span), None) for usual in keys]
    match parts:
        case [int(start), int(end), str(kind) | [str(kind)], *_] if (
            0 <= start < end <= length and kind.strip()
        ):
            return start, end, kind.strip()
    raise InputError(
        f"{place} has {span!r:.80}, which is not a start, an end and a type within its {length} characters"
    )
