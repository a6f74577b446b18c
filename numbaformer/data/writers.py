"""Writing a table back with new columns. The user's cells keep their types, if the format has any."""

import csv
import datetime
import gzip
import io
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import chain, count
from pathlib import Path
from typing import Any

from numbaformer.data.readers import json_lines
from numbaformer.data.readers.base import suffix
from numbaformer.data.readers.parquet import import_pyarrow
from numbaformer.data.readers.workbook import Cell, shown
from numbaformer.data.table import Row
from numbaformer.errors import InputError
from numbaformer.files import write_whole

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".json", ".parquet", ".ndjson")

_FORMULA = re.compile(r"\s*=|[-+@][^\s(|]*[(|]")  # as in =1+1, +SUM(A1) and -cmd|x
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_LONGEST_CELL, _MOST_ROWS, _MOST_COLUMNS = 32_767, 1_048_576, 16_384  # of a workbook
_EXACT = 10**15  # a workbook's numbers have 15 digits


def check_writable(path: Path) -> None:
    """What can be known before the slow work."""
    if suffix(path) == ".parquet":
        import_pyarrow(str(path))


def write_table(
    path: Path, names: Sequence[str] | None, rows: Sequence[Row], added: Mapping[str, Sequence[Any]]
) -> None:
    """Write the rows, and then the `added` columns, in the format that the extension names."""
    records = bool(rows) and all(isinstance(row.stored, dict) for row in rows)
    width = len(rows[0].cells) if rows else len(names or ())
    if records:
        own = list(dict.fromkeys(key for row in rows for key in row.stored))
    elif names and suffix(path) not in (*json_lines.SUFFIXES, ".parquet"):
        own = list(names)
    else:  # every column needs a name of its own
        own = _distinct([name or f"column {i}" for i, name in enumerate(names or [""] * width, 1)])
    header = [*own, *_distinct([*dict.fromkeys(own), *added])[-len(added) :]]
    extras = zip(*added.values(), strict=True)
    if suffix(path) in json_lines.SUFFIXES:
        given = (
            row.stored if records else dict(zip(own, map(_value, _cells(row)), strict=True)) for row in rows
        )
        objects = [
            {**record, **dict(zip(header[len(own) :], new, strict=True))}
            for record, new in zip(given, extras, strict=True)
        ]
        data = _json(objects, suffix(path) == ".json")
    else:
        cells = ([row.stored.get(key) for key in own] if records else _cells(row) for row in rows)
        table = [[*old, *new] for old, new in zip(cells, extras, strict=True)]
        data = {".xlsx": _workbook, ".parquet": _parquet}.get(suffix(path), _delimited)(header, table, path)
    write_whole(path, gzip.compress(data) if path.suffix.lower() == ".gz" else data)


def _cells(row: Row) -> list[Any]:
    typed = list(row.stored or ())[: len(row.cells)]
    return typed + row.cells[len(typed) :]


def _distinct(names: Sequence[str]) -> list[str]:
    """A name that is taken gets a number, so that no column hides another."""
    found: dict[str, None] = {}
    for name in names:
        candidates = chain([name], (f"{name} {number}" for number in count(2)))
        found[next(each for each in candidates if each not in found)] = None
    return list(found)


def _value(cell: Any) -> Any:
    if not isinstance(cell, Cell):
        return cell
    is_date = isinstance(cell.value, datetime.datetime) and cell.value.time() == datetime.time()
    return cell.formula or (
        cell.value.date() if is_date and "h" not in cell.number_format.lower() else cell.value
    )


def _text(cell: Any) -> str:
    if isinstance(cell, Cell):  # a format may hide digits, which must not be lost
        is_rounded = isinstance(cell.value, float | datetime.datetime)
        return str(_value(cell)) if cell.formula or is_rounded else shown(cell)
    return cell if isinstance(cell, str) else json_lines.json_text(cell)


def _json(objects: list[dict[str, Any]], as_array: bool) -> bytes:
    lines = [json.dumps(each, ensure_ascii=False, default=str) for each in objects]
    text = "[\n" + ",\n".join(lines) + "\n]\n" if as_array else "".join(f"{line}\n" for line in lines)
    return text.encode(errors="backslashreplace")


def _delimited(header: list[str], rows: list[list[Any]], path: Path) -> bytes:
    """Delimited text has no types, so an apostrophe must keep a spreadsheet from running a cell."""
    text, tabs, changed = io.StringIO(), suffix(path) == ".tsv", 0
    writer = csv.writer(text, delimiter="\t" if tabs else ",")
    for row in [header, *rows]:
        cells = list(map(_text, row))
        safe = [f"'{cell}" if _FORMULA.match(cell) else cell for cell in cells]
        changed += safe != cells
        writer.writerow(safe)
    if changed:
        log.warning(
            f"In {changed:,} row(s) of {path}, a cell that a spreadsheet would run as a formula now begins "
            "with an apostrophe. An .xlsx or .jsonl file keeps such cells as they are."
        )
    encoding = "utf-8" if tabs else "utf-8-sig"  # Excel needs the mark to see UTF-8
    return text.getvalue().encode(encoding, "backslashreplace")


def _parquet(header: list[str], rows: list[list[Any]], path: Path) -> bytes:
    pyarrow, columns, data = import_pyarrow(str(path)), {}, io.BytesIO()
    for i, name in enumerate(header):
        try:
            columns[name] = pyarrow.array([_value(row[i]) for row in rows])
        except (pyarrow.ArrowException, OverflowError):
            raise InputError(f"the column {name!r} mixes types, which Parquet cannot: write .jsonl") from None
    pyarrow.parquet.write_table(pyarrow.table(columns), data)
    return data.getvalue()


def _workbook(header: list[str], rows: list[list[Any]], path: Path) -> bytes:
    from openpyxl import Workbook

    if len(rows) >= _MOST_ROWS or len(header) > _MOST_COLUMNS:
        raise InputError(
            f"a workbook holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} cells: write .csv or .jsonl"
        )
    workbook, data = Workbook(), io.BytesIO()
    for number, row in enumerate([header, *rows], 1):
        for column, given in enumerate(row, 1):
            if given not in (None, "", Cell(None)):
                _fill(workbook.active.cell(number, column), given)
    workbook.save(data)
    return data.getvalue()


def _fill(cell: Any, given: Any) -> None:
    value, number_format, formula = given if isinstance(given, Cell) else Cell(given)
    is_a_workbooks = isinstance(given, Cell) and not isinstance(value, str)
    if is_a_workbooks or _is_exact_in_a_workbook(value):
        cell.value = formula or value
    else:
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value))
        if len(text) > _LONGEST_CELL:
            raise InputError(
                f"row {cell.row} would be cut short, since a workbook's cell holds {_LONGEST_CELL:,} "
                "characters: write .csv or .jsonl"
            )
        cell.value = text
        cell.data_type = "s"  # "=1+1" is text, not a formula
    if isinstance(given, Cell):
        cell.number_format = number_format


def _is_exact_in_a_workbook(value: Any) -> bool:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int | Decimal) and -_EXACT < value < _EXACT
