"""Finding where a table starts, and whether its first row names its columns."""

import logging
import re
from collections.abc import Callable, Collection
from statistics import median

from numbaformer.data import names
from numbaformer.data.labels import as_list, is_gap, label_key
from numbaformer.data.table import Row, Table, cell_text

log = logging.getLogger(__name__)

TITLE_ROWS = 4

_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_SENTENCE = re.compile(r"(?!no\.$).*[.!?。！？]", re.IGNORECASE)
_READ = f"{names.TEXT}|{names.SOURCE}|{names.PROMPT}"
_WRITTEN = f"{names.LABEL}|{names.TARGET}|{names.ANSWER}"


def with_names(
    table: Table, header: bool | None, is_expected: Callable[[str], bool], labels: Collection[str] = ()
) -> Table:
    """The table without any title, and with its header as its `names`, if it has one.

    `is_expected` tells the name of a column that the task looks for. `labels` are those that a model knows.
    """
    if table.names or not table.rows:
        return table
    rows = _without_titles(table, header, is_expected)
    top = rows[0].cells
    if header is None:
        header = has_usual_header(rows) or has_expected_header(rows, is_expected)
        if not header and _stands_out(rows, labels):
            log.info(f"Took row {rows[0].number} of {table.origin} as its header; --no-header keeps it.")
            header = True
    if not header:
        return table._replace(rows=rows)
    body = [row for row in rows if row.cells != top]  # tables that were pasted together repeat it
    rest = (row for row in table.rest if row.cells != top)
    return Table(table.origin, body, _texts(rows[0]), rest)


def has_usual_header(rows: list[Row]) -> bool:
    """Whether the first row has usual names, or names above a column of numbers, such as pandas' index."""
    top, *body = map(_texts, rows[:20])
    if _are_usual(top) or "text" in map(str.casefold, top):
        return True
    columns = list(zip(*(cells for cells in body if len(cells) == len(top)), strict=True))
    numeric = [i for i, cells in enumerate(columns) if all(map(_NUMBER.fullmatch, cells))]
    has_index = not top[0] and 0 in numeric and all(map(str.isdecimal, columns[0]))
    has_index = has_index and len(set(columns[0])) == len(columns[0])
    return bool(numeric) and len(top) > 1 and all(map(_is_name, top[1:] if has_index else top))


def has_expected_header(rows: list[Row], is_expected: Callable[[str], bool]) -> bool:
    """Whether the first row holds only names, one of them expected and no value of its own column."""
    top, *body = map(_texts, rows[:200])
    for i, cell in enumerate(top):
        if is_expected(cell) and not any(cells[i : i + 1] == [cell] and cells != top for cells in body):
            return all(_is_name(other) or is_expected(other) or not other for other in top)
    return False


def _stands_out(rows: list[Row], labels: Collection[str]) -> bool:
    """Whether the first row is unlike those below it: above numbers, lists, recurring labels or sentences."""
    top = _texts(rows[0])
    body = [cells for cells in map(_texts, rows[1:]) if len(cells) == len(top)]
    if not body or top in body or any(label_key(cell) in labels or as_list(cell) is not None for cell in top):
        return False
    is_odd = False
    for first, cells in zip(top, zip(*body, strict=True), strict=True):
        filled = [cell.casefold() for cell in cells if cell]
        distinct, sample = set(filled), filled[:200]
        if not first or is_gap(first) or not filled:
            continue
        numbers = sum(bool(_NUMBER.fullmatch(cell)) or as_list(cell) is not None for cell in sample)
        if numbers > len(sample) / 2:
            if _NUMBER.fullmatch(first):
                return False
            is_odd = True
        elif 2 * len(distinct) <= len(filled) or all(label_key(cell) in labels for cell in distinct):
            if first.casefold() in distinct:
                return False
            is_odd = is_odd or _is_name(first)
    are_words = all(re.fullmatch(r"\w[\w-]{0,19}", cell, re.ASCII) for cell in top)
    return is_odd or (are_words and median(len("".join(cells)) for cells in body) > 3 * len("".join(top)))


def _without_titles(table: Table, header: bool | None, is_expected: Callable[[str], bool]) -> list[Row]:
    """Leave out what is above the table, such as a title or Excel's `sep=;`.

    With `--no-header` every row is data. With `--header`, a first row as wide as the table is the header.
    """
    rows, first = table.rows, 0
    wide = [i for i, row in enumerate(rows[:10]) if len(_filled(row)) > 1]
    if header is False:
        first = int(bool(re.fullmatch("sep=.?", "".join(_texts(rows[0])))))
    elif wide and 2 * sum(len(row.cells) > 1 for row in rows[wide[0] :]) > len(rows) - wide[0]:
        first = wide[0]
        # The header of a table with one named column has one filled cell, as a title has.
        above = rows[first - 1 :]
        if first and len(above[0].cells) >= len(above[1].cells) and not _are_usual(_texts(above[1])):
            is_given = header and above[1].number == above[0].number + 1 and not has_usual_header(above[1:])
            is_named = _are_usual(_filled(above[0])) or any(map(is_expected, _filled(above[0])))
            first -= bool(has_usual_header(above) or is_named or is_given)
    if header is None and rows[first:] and not has_usual_header(rows[first:]):
        # A title may hold the delimiter.
        first = next((i for i in wide[:TITLE_ROWS] if _names_both_sides(_texts(rows[i]))), first)
    if first and rows[first:]:
        log.warning(f"Skipped what is above row {rows[first].number} of {table.origin}, as a title.")
    return rows[first:] or rows


def _texts(row: Row) -> list[str]:
    return [cell_text(cell).strip() for cell in row.cells]


def _filled(row: Row) -> list[str]:
    return list(filter(None, _texts(row)))


def _is_name(cell: str) -> bool:
    """A name is short, and does not end as a sentence does."""
    return 0 < len(cell) <= 30 and not _NUMBER.fullmatch(cell) and not _SENTENCE.fullmatch(cell)


def _are_usual(cells: list[str]) -> bool:
    return sum(map(names.is_usual, cells)) >= min(2, len(cells))


def _names_both_sides(cells: list[str]) -> bool:
    """Whether one cell names what a model reads, and another what it writes."""
    return all(any(names.matches(side, cell) for cell in cells) for side in (_READ, _WRITTEN))
