"""Sentences from a table with a row for each word: finding its columns, and where each sentence ends."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from numbaformer.data import doubts, names
from numbaformer.data.accounting import settle
from numbaformer.data.columns import Column, columns_of
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Role, Schema, Shape
from numbaformer.data.sources import Reading
from numbaformer.data.table import Row, Table, all_rows
from numbaformer.data.tags import OUTSIDE, Scheme, Sentence, as_bio, of_words
from numbaformer.errors import InputError

log = logging.getLogger(__name__)

WORDS = "words?|tokens?|form|char|词|字"
TAGS = "tags?|labels?|ner( tags?)?|entity|upos|标签"

_SENTENCE_NAMES = "(sentence|sent) ?(id|idx|no|number|#)?"
_NUMBER = re.compile(r"\d+(\.\d*)?(E\+\d+)?")
_COMMENT = re.compile(r"#( .*)?")
_TITLE_ROWS, _SAMPLE = 3, 5000


class _Places(NamedTuple):
    word: int
    tag: int
    sentence: int | None  # whose cell changes, or is filled, where a sentence begins
    counter: int | None  # which counts each sentence's words from 0 or 1


def word_sentences(table: Table, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    table = _with_names(table, reading)
    at, columns = _find_places(table, reading, report)
    width, scheme = len(columns), Scheme.of([str(cell).strip() for cell in columns[at.tag].cells])
    if at.tag == width - 1 and not table.names:
        at = at._replace(tag=-1)  # some lines of CoNLL files have a column more or less

    def is_word(row: Row) -> bool:
        fits = len(row.cells) > max(1, at.word, at.tag) and (scheme.is_bio or len(row.cells) >= width)
        return fits and scheme.reads(row.cells[at.tag])

    def sentence(rows: list[Row]) -> Sentence:
        tags = scheme.as_bio([row.cells[at.tag] for row in rows], table.origin)
        return of_words([row.cells[at.word].strip(" ") or " " for row in rows], tags)

    rows, titles, started, latest = list[Row](), list[Row](), False, ""
    for row in all_rows(table):
        mark = "".join(row.cells[at.sentence :][:1]).strip() if at.sentence is not None else ""
        if rows and (mark not in ("", latest) if at.sentence is not None else _begins(row, rows[-1], at)):
            yield sentence(rows)
            rows = []
        latest, line = mark or latest, " ".join(row.cells)
        is_comment = _COMMENT.fullmatch(line) and (not is_word(row) or re.match(r"# \S+ *= ", line))
        if line.startswith("-DOCSTART-") or (is_comment and not rows):
            continue
        if is_word(row):
            rows.append(row)
            if titles and not started:
                numbers = ", ".join(str(title.number) for title in titles)
                log.warning(f"Skipped line(s) {numbers} of {table.origin}, above the first tagged word.")
            started = True
        elif not started and len(titles) < _TITLE_ROWS and reading.header is None:
            titles.append(row)
        else:
            raise _untagged(row if started or not titles else titles[0], at, table.origin)
    if titles and not started:
        raise _untagged(titles[0], at, table.origin)
    yield sentence(rows)


def _untagged(row: Row, at: _Places, origin: str) -> InputError:
    is_number = "".join(row.cells[at.tag :][:1]).strip().isdecimal()
    numbers = "Numbers do not say where an entity begins: use the tags' names. " * is_number
    return InputError(
        f"line {row.number} of {origin} is not a word and a BIO tag (O, B-type or I-type): "
        f"{' '.join(row.cells)!r:.60}. {numbers}If the tag is elsewhere, give --columns WORD,TAG"
    )


def _begins(row: Row, before: Row, at: _Places) -> bool:
    """The words' numbers say where a sentence begins, if there are any. Otherwise a blank row does."""
    numbers = [
        "".join(each.cells[at.counter :][:1]).strip() for each in (before, row) if at.counter is not None
    ]
    if numbers and all(map(_NUMBER.fullmatch, numbers)) and (step := float(numbers[1]) - float(numbers[0])):
        return step < 0 or (step > 1 and row.number > before.number + 1)
    return row.number > before.number + 1 or row.cells[0].startswith("-DOCSTART-")


def _with_names(table: Table, reading: Reading) -> Table:
    """A blank line or a comment may stand anywhere, so only its names tell a header."""
    if table.names or reading.header is False:
        return table
    asked = {names.folded(part) for parts in reading.chosen for part in parts if not part.isdecimal()}
    if reading.remembered and not asked:
        asked = {key for keys in reading.remembered["roles"].values() for key in keys}
    for i, row in enumerate(table.rows[: 1 if reading.header else _TITLE_ROWS + 1]):
        cells = set(map(names.folded, row.cells))
        is_usual = all(
            any(names.matches(side, cell) for cell in cells) for side in (f"{WORDS}|text", f"{TAGS}|pos")
        )
        if table.rows[i + 1 :] and (reading.header or is_usual or (asked and asked <= cells)):
            if i:
                log.warning(f"Skipped what is above row {row.number} of {table.origin}, as a title.")
            return table._replace(rows=table.rows[i + 1 :], names=[cell.strip() for cell in row.cells])
    return table


def _find_tags(columns: list[Column]) -> list[Column]:
    """The last of those with BIO tags, unless it holds the entities nested in an earlier one's."""
    worded = [column for column in columns if not column.holds_numbers]
    tags = {column: list(map(as_bio, column.texts)) for column in worded}
    bio = [column for column in worded if 2 * sum(map(bool, tags[column])) > len(tags[column])]
    if not bio:
        plain = worded[1:] or columns[-1:]  # the first holds the words
        return [column for column in plain if OUTSIDE in tags.get(column, ())] or plain
    kinds = {
        each: Counter(tag[2:] for tag in map(as_bio, map(str, each.filled)) if tag and tag != OUTSIDE)
        for each in bio
    }
    outer = [each for each in bio if not kinds[bio[-1]] or kinds[each].keys() & kinds[bio[-1]].keys()]
    return [max(outer, key=lambda column: (kinds[column].total(), column.number))]


def _find_words(columns: list[Column]) -> list[Column]:
    likely = [column for column in columns if not (column.holds_numbers or _is_sentence_id(column))]
    return likely[:1] or [column for column in columns if column.is_called(f"{WORDS}|text")]


_WORD, _TAG = Role("words", (WORDS, "text"), find=_find_words), Role("tags", (TAGS,), find=_find_tags)
_SCHEMA = Schema([Shape((_WORD, _TAG), [doubts.judges])], "WORD,TAG")


def _find_places(table: Table, reading: Reading, report: LoadReport) -> tuple[_Places, list[Column]]:
    """Beside the word and its tag, a column may number the sentences, or each sentence's words."""
    sample = [row for row in table.rows[:_SAMPLE] if not row.cells[0].startswith(("#", "-DOCSTART-"))]
    width = Counter(len(row.cells) for row in sample or table.rows).most_common(1)[0][0]
    columns = columns_of(
        table._replace(rows=[row for row in sample or table.rows if len(row.cells) == width])
    )
    word, tag = settle(table.origin, columns, _SCHEMA, reading, report).used[-2:]
    if word.name and not reading.columns and word.holds_sentences:
        raise InputError(
            f"{table.origin} has whole texts in the column {word.title}, but no spans or lists of tags"
        )
    rest = [column for column in columns if column not in (word, tag) and column.filled]
    before = [column for column in rest if column.number < word.number]
    ids = [column for column in rest if column.is_called(_SENTENCE_NAMES)]
    if not any(b.number > a.number + 1 for a, b in pairwise(table.rows[:_SAMPLE])):  # no blank row
        ids = ids or list(filter(_is_sentence_id, before))[-1:]
    counters = [column for column in before if column.holds_numbers and _counts_words(column.filled)][-1:]
    report.unused = [column.title for column in rest if column not in ids + counters]
    sentence, counter = (found[0].index if found else None for found in (ids, counters))
    return _Places(word.number - 1, tag.number - 1, sentence, counter), columns


def _counts_words(cells: list[Any]) -> bool:
    numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell.strip())]
    return 2 * sum(b == a + 1 for a, b in pairwise(numbers)) > len(numbers) and numbers.count(numbers[0]) > 1


def _is_sentence_id(column: Column) -> bool:
    """Such a cell holds for several words, or is blank after the first, and its value never comes back."""
    runs = [cell for cell, _ in groupby(column.filled)]
    return column.is_called(_SENTENCE_NAMES) or 0 < len(runs) == len(set(runs)) <= len(column.cells) / 2
