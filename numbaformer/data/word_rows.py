"""Sentences from a table with a row for each word: finding its columns, and where each sentence ends."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from numbaformer.data.columns import find_column, parse_columns
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.table import Row, Table, all_rows
from numbaformer.data.tags import OUTSIDE, Scheme, Sentence, as_bio, of_words
from numbaformer.errors import InputError

log = logging.getLogger(__name__)

WORD_NAMES = {"word", "words", "token", "tokens", "form", "char", "词", "字"}
TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "entity", "upos", "标签"}

_SENTENCE_NAMES = re.compile(r"(sentence|sent)[\s_.-]*(id|idx|no|number|#)?\.?")
_NUMBER = re.compile(r"\d+(\.\d*)?(E\+\d+)?")
_COMMENT = re.compile(r"#( .*)?")
_TITLE_ROWS, _SAMPLE = 3, 5000


class _Columns(NamedTuple):
    word: int
    tag: int
    sentence: int | None  # whose cell changes, or is filled, where a sentence begins
    counter: int | None  # which counts each sentence's words from 0 or 1


def word_sentences(table: Table, reading: Reading, report: LoadReport) -> Iterator[Sentence]:
    names, table = _take_header(table, reading)
    sample = [row for row in table.rows[:_SAMPLE] if not row.cells[0].startswith(("#", "-DOCSTART-"))]
    width = Counter(len(row.cells) for row in sample or table.rows).most_common(1)[0][0]
    body = [row.cells for row in sample or table.rows if len(row.cells) == width]
    at = _find_columns(
        table, names, [[cell.strip() for cell in column] for column in zip(*body, strict=True)], reading
    )
    report.columns = [names[i] if names and names[i:] else str(i + 1) for i in at[:2]]
    if at.tag == width - 1 and not names:
        at = at._replace(tag=-1)  # some lines of CoNLL files have a column more or less
    scheme = Scheme.of([cells[at.tag] for cells in body])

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


def _untagged(row: Row, at: _Columns, origin: str) -> InputError:
    is_number = "".join(row.cells[at.tag :][:1]).strip().isdecimal()
    numbers = "Numbers do not say where an entity begins: use the tags' names. " * is_number
    return InputError(
        f"line {row.number} of {origin} is not a word and a BIO tag (O, B-type or I-type): "
        f"{' '.join(row.cells)!r:.60}. {numbers}If the tag is elsewhere, give --columns WORD,TAG"
    )


def _begins(row: Row, before: Row, at: _Columns) -> bool:
    """The words' numbers say where a sentence begins, if there are any. Otherwise a blank row does."""
    numbers = [
        "".join(each.cells[at.counter :][:1]).strip() for each in (before, row) if at.counter is not None
    ]
    if numbers and all(map(_NUMBER.fullmatch, numbers)) and (step := float(numbers[1]) - float(numbers[0])):
        return step < 0 or (step > 1 and row.number > before.number + 1)
    return row.number > before.number + 1 or row.cells[0].startswith("-DOCSTART-")


def _take_header(table: Table, reading: Reading) -> tuple[list[str] | None, Table]:
    if table.names or reading.header is False:
        return table.names, table
    asked = {
        part.casefold() for [part, *_] in parse_columns(reading.columns or "1,2", 2) if not part.isdecimal()
    }
    for i, row in enumerate(table.rows[: 1 if reading.header else _TITLE_ROWS + 1]):
        names = {cell.strip().casefold() for cell in row.cells}
        is_usual = names & (WORD_NAMES | {"text"}) and names & (TAG_NAMES | {"pos"}) and len(names) > 1
        if table.rows[i + 1 :] and (reading.header or is_usual or (asked and asked <= names)):
            if i:
                log.warning(f"Skipped what is above row {row.number} of {table.origin}, as a title.")
            return [cell.strip() for cell in row.cells], table._replace(rows=table.rows[i + 1 :])
    return None, table


def _find_columns(
    table: Table, names: list[str] | None, columns: list[list[str]], reading: Reading
) -> _Columns:
    width = len(columns)
    if width < 2:
        raise InputError(f"{table.origin} has one column. Give a word and its tag on each line")
    folded = [name.casefold() for name in (names or []) + [""] * width][:width]
    numeric = [
        i
        for i in range(width)
        if sum(bool(_NUMBER.fullmatch(cell)) for cell in columns[i]) >= 0.9 * len(columns[i])
    ]
    if reading.columns is not None:
        word, tag = (
            find_column(parts[0], names, width, table) for parts in parse_columns(reading.columns, 2)
        )
    else:
        tag = _tag_column(folded, columns, numeric, table.origin)
        others = [i for i in range(width) if i != tag]
        likely = [i for i in others if i not in numeric and not _is_sentence_id(folded[i], columns[i])]
        word = ([i for i in others if folded[i] in WORD_NAMES] or likely or others[-1:])[0]
        if (word in numeric and len(columns[word]) > 10 and folded[word] not in WORD_NAMES) or not any(
            columns[word]
        ):
            raise InputError(f"no column of {table.origin} seems to hold words: give --columns WORD,TAG")
    rest = [i for i in range(width) if i not in (word, tag)]
    ids = [i for i in rest if _SENTENCE_NAMES.fullmatch(folded[i])]
    has_gaps = any(b.number > a.number + 1 for a, b in pairwise(table.rows[:_SAMPLE]))
    ids = (
        ids or [i for i in rest if i < word and not has_gaps and _is_sentence_id(folded[i], columns[i])][-1:]
    )
    counters = [i for i in rest if i < word and i in numeric and _counts_words(columns[i])]
    return _Columns(word, tag, *(next(iter(found), None) for found in (ids, counters[::-1])))


def _tag_column(names: list[str], columns: list[list[str]], numeric: list[int], origin: str) -> int:
    """The last of those with BIO tags, unless it holds the entities nested in an earlier one's."""
    tags = [list(map(as_bio, column)) for column in columns]
    named = [i for i, name in enumerate(names) if name in TAG_NAMES and i not in numeric]
    bio = [i for i in named or range(1, len(tags)) if 2 * sum(map(bool, tags[i])) > len(tags[i])]
    if not bio:
        candidates = named or [i for i in range(len(tags)) if i not in numeric and any(columns[i])][1:]
        with_outside = [i for i in candidates if OUTSIDE in tags[i]]
        if len(found := with_outside or candidates) > 1:
            raise InputError(
                f"it is not clear which column of {origin} holds the tags: give --columns WORD,TAG"
            )
        return found[0] if found else len(tags) - 1
    kinds = {i: Counter(tag[2:] for tag in tags[i] if tag and tag != OUTSIDE) for i in bio}
    outer = [i for i in bio if not kinds[bio[-1]] or kinds[i].keys() & kinds[bio[-1]].keys()]
    return max(outer, key=lambda i: (kinds[i].total(), i))


def _counts_words(cells: list[str]) -> bool:
    numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell)]
    return 2 * sum(b == a + 1 for a, b in pairwise(numbers)) > len(numbers) and numbers.count(numbers[0]) > 1


def _is_sentence_id(name: str, cells: list[str]) -> bool:
    """Such a cell holds for several words, or is blank after the first, and its value never comes back."""
    runs = [cell for cell, _ in groupby(filter(None, cells))]
    return bool(_SENTENCE_NAMES.fullmatch(name)) or 0 < len(runs) == len(set(runs)) <= len(cells) / 2
