"""CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from numbaformer.data.lines import LONGEST_LINE
from numbaformer.data.readers.base import Format, Source
from numbaformer.data.spool import Spool
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError

_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]|"")*+"(?![^\t\r\n])')
_ANY_QUOTED_CELL = re.compile(r'(?<![^\t,;|\n])"(?:[^"]|"")*+"(?![^\t,;|\n])|(?<=[,;])"(?:[^"]|"")*+\Z')
_OPEN_CELL = re.compile(r'[\t\r\n]?"(?:[^"]|"")*+')


def read(source: Source) -> Table:
    delimiter = source.delimiter or ("\t" if source.suffix == ".tsv" else _detect_delimiter(source.opening))
    return tabulate(source.name, _rows(source.blocks(), delimiter, source.name))


def _detect_delimiter(lines: list[str]) -> str:
    from clevercsv import Detector

    text = "".join(line + "\n" for line in lines)
    outside = _ANY_QUOTED_CELL.sub("x", text)  # what a quoted cell holds, such as a table, is no evidence
    present = [each for each in "\t,;|" if each in outside]
    dialect = Detector().detect(text, delimiters=present) if present else None
    return str((dialect and dialect.delimiter) or ",")


def _rows(blocks: Iterable[list[str]], delimiter: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    lines: Iterable[str] = chain.from_iterable(blocks)
    if delimiter == "\t":
        lines = spool = Spool(blocks)
        if not _quotes_are_syntax(spool.blocks()):
            yield from enumerate((line.split("\t") for line in lines), 1)
            return
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    ended = (line + "\n" for line in lines)
    reader, number = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"row {number} of {origin} is not valid CSV ({error}): check its quotes") from None


def _quotes_are_syntax(blocks: Iterable[list[str]]) -> bool:
    """Corpora such as Tatoeba do not quote, though a sentence may begin with a quotation mark.

    So between tabs the marks are syntax only if every one of them is placed as a spreadsheet would place it,
    and if they do not join lines that are all whole rows by themselves.
    """
    unclosed, tabs, joins, quotes = "", set[int](), False, False
    for lines in blocks:
        text = unclosed + "\n".join(lines) + "\n"
        tabs.update(line.count("\t") for line in lines if line)
        quotes = quotes or '"' in text
        joins = joins or any("\n" in cell for cell in _QUOTED_CELL.findall(text))
        left = _QUOTED_CELL.sub("", text)
        unclosed = left[max(0, left.index('"') - 1) :] if '"' in left else ""
        if len(unclosed) > LONGEST_LINE or (unclosed and not _OPEN_CELL.fullmatch(unclosed)):
            return False
    return quotes and not unclosed and not (joins and len(tabs) == 1 and tabs != {0})


FORMAT = Format((".csv", ".tsv"), read)
