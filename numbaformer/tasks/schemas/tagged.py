"""Tagged sentences, from a row for each word, or from records of lists or of spans."""

from collections.abc import Iterator

from numbaformer.data import doubts
from numbaformer.data.columns import Column
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import label_studio, prodigy
from numbaformer.data.layouts.spans import of_spans
from numbaformer.data.readers import conll
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.roles import TEXT, Role, Schema, Shape, never
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.data.table import Cell, CellError, Table, cell_text, stored_text
from numbaformer.data.tags import Scheme, Sentence, as_bio, of_words
from numbaformer.errors import InputError
from numbaformer.tasks.schemas.word_rows import TAGS, WORDS, word_sentences


def _holds_spans(column: Column) -> bool:
    return any(isinstance(item, list | dict) for items in column.lists for item in items)


def _find_spans(columns: list[Column]) -> list[Column]:
    return [column for column in columns if _holds_spans(column) and not column.is_called(WORDS)]


def _find_tags(columns: list[Column]) -> list[Column]:
    """Of several lists, that with the most BIO tags, or else the last."""

    def count_bio(column: Column) -> int:
        return sum(as_bio(str(item)) is not None for items in column.lists[:100] for item in items)

    lists = [column for column in columns if column.lists and not _holds_spans(column)]
    return [column for column in lists if count_bio(column) == max(map(count_bio, lists))][-1:]


def _as_it_is(cell: Cell) -> Cell:
    return cell


_NAMED = "ner.*|.*entit.*|.*spans?", TAGS
_TEXT = TEXT._replace(called=(*TEXT.called, "data"), read=_as_it_is)
_WORDS = Role("words", (WORDS, *TEXT.called), _as_it_is)
_SCHEMA = Schema(
    [
        Shape((_TEXT, Role("spans", _NAMED, _as_it_is, _find_spans, never)), doubts.OF_LABELS),
        Shape((_WORDS, Role("tags", _NAMED, _as_it_is, _find_tags, never)), doubts.OF_LABELS),
    ],
    "WORDS,TAGS or TEXT,SPANS",
    (*label_studio.LAYOUTS, prodigy.LAYOUT),
)


def read_tagged(data: Data, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    """The sentences of each file in turn. In memory, a sentence may be a list of words and a list of tags."""
    paths, kept = paths_of(data), 0
    tables = (reading.table(path, conll.FORMAT) for path in paths) if paths else [one_table(data, reading)]
    for table in tables:
        read = _sentence_rows if _has_lists(table) else word_sentences
        for sentence in read(table, reading, report) if table.rows else ():
            if sentence[0]:
                kept += 1
                report.rows += 1
                yield sentence
    if not kept:
        raise InputError(f"there are no tagged words in {' and '.join(paths or ['the data'])}")


def _has_lists(table: Table) -> bool:
    """In a file of words, one may itself be such as `[1]`, so text must spell a list in most rows."""
    rows = table.rows[:200]
    if any(not isinstance(cell, str) for row in rows for cell in row.cells):
        return True
    spelled = [cell for row in rows for cell in row.cells if as_list(cell) is not None]
    return 3 * len(spelled) > len(rows) or any(cell.startswith(("[[", "[{")) for cell in spelled)


def _sentence_rows(table: Table, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    """A sentence a row: its words and their tags, or its text and the spans of its entities."""
    resolved = resolve(table, _SCHEMA, reading, report)
    text_column, *_, tag_column = resolved.binding.used
    sample = (tag for tags in tag_column.lists for tag in tags if not isinstance(tag, list | dict))
    scheme = Scheme.of(list(map(str, sample)))
    for row, (text, cell) in resolved.rows:
        tags, words = as_list(cell or []), as_list(text)
        try:
            are_spans = tags is not None and all(isinstance(tag, list | dict) for tag in tags)
            if tags is not None and are_spans and isinstance(text, str) and words is None:
                stored = stored_text(resolved.table, row, text_column.index, text)
                yield of_spans(stored, tags, report.parts_left_out)
                continue
            words = cell_text(text).split() if words is None else words
            if tags is None or len(words) != len(tags):
                raise CellError("no list of words with a list of as many tags")
        except CellError as error:
            raise error.at(row, table.origin) from None
        bio = scheme.as_bio(list(map(str, tags)), f"row {row.number} of {table.origin}")
        yield of_words([str(word).strip(" ") for word in words], bio)
