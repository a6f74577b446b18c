"""Excel's workbooks, with each cell as Excel shows it.

openpyxl reads them, since calamine gives neither a cell's number format nor a formula that has no value.
"""

import datetime
import logging
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, cell_text, tabulate
from numbaformer.errors import InputError

log = logging.getLogger(__name__)

_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")  # how a workbook spells a character that XML cannot hold
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_EMPTY_COLUMNS = 64  # past this many, a column that holds nothing is dropped


class Cell(NamedTuple):
    value: Any
    number_format: str = "General"
    formula: str | None = None  # only of a cell that has no value


_BLANK = Cell(None)


def read(source: Source) -> Table:
    with source.binary() as file, warnings.catch_warnings(action="ignore"):  # of styles and extensions
        try:
            rows = _table(file, source.name)
        except InputError:
            raise
        except Exception as error:  # a damaged workbook fails in zipfile, XML or openpyxl itself
            raise InputError(f"{source.name} is not an .xlsx workbook: {error}") from None
    used = {column for cells in rows.values() for column in cells}
    near = max((column for column in used if column <= len(used) + _EMPTY_COLUMNS), default=0)
    columns = sorted(used.union(range(1, near + 1)))
    source.check_whole(len(rows) * len(columns), "save its table by itself, as CSV")
    filled = ((number, [cells.get(column, _BLANK) for column in columns]) for number, cells in rows.items())
    return tabulate(source.name, filled, shown)


def shown(cell: Cell) -> str:
    """Dates are in ISO 8601, and a number in any but a plain format is as it was typed."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        has_time = "h" in cell.number_format.lower()
        minutes = has_time and "s" not in cell.number_format.lower()
        return value.isoformat(" ", "minutes" if minutes else "seconds") if has_time else str(value.date())
    if not isinstance(value, int | float):
        return cell_text(value)
    if not (parts := _NUMBER_FORMAT.fullmatch(cell.number_format)):
        return f"{value:.15g}"
    groups, digits, decimals, percent = parts.groups("")
    width = len(digits) + len(decimals) + bool(decimals)
    shown, separator = value * 100 if percent else value, "," if groups else ""
    return f"{shown:0{width}{separator}.{len(decimals)}f}{percent}"


def _table(file: IO[bytes], origin: str) -> dict[int, dict[int, Cell]]:
    """The cells, by row and column, of the one visible sheet that holds a table."""
    from openpyxl import load_workbook

    values, formulas = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))
    sheets: dict[str, dict[int, dict[int, Cell]]] = {}
    for sheet in (sheet for sheet in values.worksheets if sheet.sheet_state == "visible"):
        rows = sheets[sheet.title] = {}
        blank = set()
        for cell in _cells(sheet):
            value = _unescaped(cell.value) if isinstance(cell.value, str) else cell.value
            if value is not None:
                rows.setdefault(cell.row, {})[cell.column] = Cell(value, cell.number_format)
            elif cell.data_type != "str":  # which is a formula whose value is ""
                blank.add(cell.coordinate)
        lacking = (
            [c for c in _cells(formulas[sheet.title]) if c.coordinate in blank and c.value] if blank else []
        )
        for cell in lacking:
            formula = str(getattr(cell.value, "text", cell.value))
            rows.setdefault(cell.row, {})[cell.column] = Cell(None, cell.number_format, formula)
        if lacking:
            log.warning(
                f"{len(lacking):,} formula(s) of {origin}, from {lacking[0].coordinate} on, have no stored "
                "value and are read as blank. To store their values, open the file in a spreadsheet and "
                "save it."
            )
    filled = [title for title, rows in sheets.items() if rows]
    tables = [title for title in filled if any(len(cells) > 1 for cells in sheets[title].values())] or filled
    if len(tables) > 1:
        titles = ", ".join(tables)
        raise InputError(f"{origin} has tables on several sheets ({titles}): save the one you want by itself")
    return dict(sorted(sheets[tables[0]].items())) if tables else {}


def _cells(sheet: Any) -> Iterator[Any]:
    """Those that the file holds. The size that it declares counts every cell that was ever formatted."""
    sheet.reset_dimensions()
    return (cell for row in sheet.iter_rows() for cell in row if hasattr(cell, "row"))


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    units = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


FORMAT = Format((".xlsx", ".xlsm"), read)
