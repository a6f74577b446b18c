"""Tagged sentences in CoNLL's format, and the entities that BIO tags mark."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.account import Account
from numbaformer.text.data import Data, Reading, paths_of, rows_of
from numbaformer.text.lines import read_lines
from numbaformer.text.tables import read_table, suffix

log = logging.getLogger(__name__)

OUTSIDE = "O"
_PREFIXES = {"B": "B", "S": "B", "U": "B", "I": "I", "M": "I", "E": "I", "L": "I"}  # BIOES and its kin
_TITLE_LINES = 3


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def as_bio(tag: str) -> str | None:
    """`O`, `B-type` or `I-type`, or None if this is no tag."""
    prefix, _, kind = tag.strip().partition("-")
    if prefix.upper() in _PREFIXES:
        return f"{_PREFIXES[prefix.upper()]}-{kind or '_'}"
    return OUTSIDE if tag.strip().upper() == OUTSIDE else None


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, its first word and the word after its last. A stray `I-` begins one."""
    found: list[tuple[str, int, int]] = []
    for place, tag in enumerate(tags):
        if tag.startswith("I-") and found and (found[-1][0], found[-1][2]) == (tag[2:], place):
            found[-1] = tag[2:], found[-1][1], place + 1
        elif tag != OUTSIDE:
            found.append((tag[2:], place, place + 1))
    return found


def read_conll(data: Data, reading: Reading, account: Account | None = None) -> list[Sentence]:
    """The sentences of each file in turn. In memory, a sentence is a list of words and a list of tags."""
    paths = paths_of(data)
    if paths is None:
        sentences = [_given(row, number) for number, row in enumerate(rows_of(data), 1)]
    else:
        sentences = [sentence for path in paths for sentence in _read_file(path, reading)]
    if not (sentences := [sentence for sentence in sentences if sentence.words]):
        raise InputError(f"there are no tagged words in {' and '.join(paths or ['the data'])}")
    if account is not None:
        word_at, tag_at = _columns(reading) if paths else (0, 1)
        account.rows = len(sentences)
        account.columns = [str(word_at + 1), "the last" if tag_at < 0 else str(tag_at + 1)]
    return [Sentence(*(list(map(reading.spelled, part)) for part in sentence)) for sentence in sentences]


def _given(row: Sequence[Sequence[str]], number: int) -> Sentence:
    lists = isinstance(row, list | tuple) and all(isinstance(part, list | tuple) for part in row)
    if not lists or len(row) != 2 or len(row[0]) != len(row[1]):
        raise InputError(f"row {number} of the data is not a list of words and a list of as many tags")
    tags = [as_bio(str(tag)) or "" for tag in row[1]]
    if "" in tags:
        raise InputError(f"row {number} of the data has {row[1][tags.index('')]!r}, which is not a BIO tag")
    return Sentence([str(word) for word in row[0]], tags)


def _read_file(path: str, reading: Reading) -> Iterator[Sentence]:
    word_at, tag_at = _columns(reading)
    lines = list(enumerate(_lines(path, reading), 1))
    lines = lines[1 if reading.header else 0 :]
    # The separator is the one after which most lines have a tag.
    sample = [line for _, line in lines[:500] if line.strip()]
    separator = max(
        ("\t", " ", ",", ";"),
        key=lambda each: sum(bool(_parse(line, each, word_at, tag_at)) for line in sample),
    )
    sentence, titles, started = Sentence([], []), list[int](), False
    for number, line in lines:
        parsed = _parse(line, separator, word_at, tag_at) or _parse(line, " ", word_at, tag_at)
        if line.startswith("-DOCSTART-") or not line.replace(separator, "").strip():
            yield sentence
            sentence = Sentence([], [])
        elif parsed:
            sentence.words.append(parsed[0])
            sentence.tags.append(parsed[1])
            started = True
        elif re.match(r"# \S+ *=|#( .*)?$", line) and not sentence.words:
            continue  # a comment above its sentence
        elif not started and len(titles) < _TITLE_LINES and reading.header is None:
            titles.append(number)
        else:
            at = number if started or not titles else titles[0]
            raise InputError(
                f"line {at} of {path} is not a word and a BIO tag (O, B-type or I-type): "
                f"{dict(lines)[at]!r:.60}. If the tag is not last, give --columns WORD,TAG"
            )
    if titles and started:
        log.warning(f"Skipped line(s) {', '.join(map(str, titles))} of {path}, above the first tagged word.")
    yield sentence


def _lines(path: str, reading: Reading) -> list[str]:
    """A workbook's rows become lines with tabs."""
    if suffix(path) != ".xlsx":
        return read_lines(path, reading.encoding)
    table = read_table(path)
    rows = {number: "\t".join(cells) for number, cells in chain(table.rows, table.rest)}
    return [rows.get(number + 1, "") for number in range(max(rows, default=0))]


def _columns(reading: Reading) -> tuple[int, int]:
    if reading.columns is None:
        return 0, -1
    items = reading.columns.split(",") if isinstance(reading.columns, str) else reading.columns
    if len(items) != 2 or not all(str(item).strip().isdecimal() and int(item) for item in items):
        raise InputError(f"--columns needs the word's and the tag's numbers, from 1, not {reading.columns}")
    return int(items[0]) - 1, int(items[1]) - 1


def _parse(line: str, separator: str, word_at: int, tag_at: int) -> tuple[str, str] | None:
    """Only tabs and plain spaces separate: a word may be a no-break space, or the separator itself."""
    if separator == " ":
        cells = re.findall("[^ \t]+", line)
    else:
        pattern = f'(?:^|{separator})("(?:[^"]|"")+"(?={separator}|$)|[^{separator}]*)'
        cells = (
            line.rstrip(" \t").split("\t")
            if separator == "\t"
            else re.findall(pattern, line.rstrip(separator))
        )
        if separator != "\t":
            cells = [cell[1:-1].replace('""', '"') if re.fullmatch('".+"', cell) else cell for cell in cells]
    if len(cells) < max(2, word_at + 1, tag_at + 1) or not (tag := as_bio(cells[tag_at])):
        return None
    return cells[word_at].strip(" ") or line[:1], tag
