"""CoNLL's columns: a word a line. No name tells it from other delimited text, so a tagger asks for it."""

import re
from collections import Counter
from collections.abc import Iterator

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate


def read(source: Source) -> Table:
    """The separator is the one that cuts the most lines into the same number of cells."""

    def shape(separator: str) -> tuple[int, int]:
        widths = Counter(len(_cells(line, separator)) for line in source.opening)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 2))

    separator = source.delimiter or max("\t;,| ", key=lambda each: shape(each)[0])
    return tabulate(source.name, _rows(source, separator, shape(separator)[1]))


def _rows(source: Source, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in source.lines():
        cells = _cells(line, separator)
        if len(cells) == 1:
            cells = _cells(cells[0], " ")
        elif len(cells) == width + 1 and (at := _last_two_blanks(cells)) >= 0:
            cells[at : at + 2] = [separator]  # the word is the separator itself, with no quotes
        elif separator == " " and width == 2 < len(cells) and not line.startswith(("#", "-DOCSTART-")):
            cells = [" ".join(cells[:-1]), cells[-1]]
        yield number, cells


def _last_two_blanks(cells: list[str]) -> int:
    """The place of the last blank cell that another follows, or -1."""
    return max((i for i in range(len(cells) - 1) if not cells[i] and not cells[i + 1]), default=-1)


def _cells(line: str, separator: str) -> list[str]:
    """Only tabs and plain spaces are white space: a word may be a no-break space, or a quotation mark."""
    if separator == " ":
        return re.findall("[^ \t]+", line)
    line, mark = line.rstrip(f" \t{separator}"), re.escape(separator)
    if '"' not in line:
        return line.split(separator)
    cells = re.findall(f'(?:^|{mark})("(?:[^"]|"")*"(?={mark}|$)|[^{mark}]*)', line)
    # Between tabs a word may have quotation marks of its own, unless every cell has them.
    quoted = '""""' if separator == "\t" and not all(cell.startswith('"') for cell in cells) else '".*"'
    return [cell[1:-1].replace('""', '"') if re.fullmatch(quoted, cell) else cell for cell in cells]


FORMAT = Format((), read)
