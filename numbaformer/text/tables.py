"""Reading and writing the cells of CSV, TSV, JSON Lines and .xlsx files."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.lines import FilePath, decode, read_bytes, split_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", *_JSON_SUFFIXES)
_DIALECT_SAMPLE = 20_000  # characters; the detector takes over a second a megabyte
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]|"")*+"(?![^\t\r\n])')


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: list[str]


class Table(NamedTuple):
    """The rows that are not blank. Only records, such as JSON objects, come with their `names`."""

    origin: str
    rows: list[Row]
    names: list[str] | None = None


def suffix(path: FilePath) -> str:
    """A file's extension in lower case, looking through `.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_table(path: FilePath, encoding: str | None = None) -> Table:
    """The extension tells workbooks, JSON Lines and TSV apart; any other file's delimiter is detected."""
    data, origin = read_bytes(path), str(path)
    if suffix(path) in (".xls", ".ods", ".numbers"):
        raise InputError(f"{origin} is in a format that cannot be read: save it as .xlsx or CSV")
    if suffix(path) == ".xlsx":
        return _tabulate(origin, _workbook_rows(data, origin))
    text = decode(data, origin, encoding)
    if suffix(path) in _JSON_SUFFIXES:
        return _tabulate(origin, _json_rows(text, origin))
    delimiter = "\t" if suffix(path) == ".tsv" else _detect_delimiter(text)
    return _tabulate(origin, _delimited_rows(text, delimiter, origin))


def table_of(rows: Iterable[Any]) -> Table:
    """Rows in memory: sequences of cells, or mappings from a column's name to its cell."""
    return _tabulate("the data", enumerate(rows, 1))


def write_table(path: FilePath, names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Write the format that the extension names."""
    if suffix(path) == ".xlsx":
        data = _workbook_bytes([names, *rows])
    elif suffix(path) in _JSON_SUFFIXES:
        records = (json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in rows)
        data = "".join(record + "\n" for record in records).encode()
    else:
        text, tabs = io.StringIO(), suffix(path) == ".tsv"
        csv.writer(text, delimiter="\t" if tabs else ",").writerows([names, *rows])
        data = text.getvalue().encode("utf-8" if tabs else "utf-8-sig")  # Excel needs the mark to see UTF-8
    Path(path).write_bytes(gzip.compress(data) if Path(path).suffix.lower() == ".gz" else data)


def _tabulate(origin: str, numbered: Iterable[tuple[int, Any]]) -> Table:
    rows: list[Row] = []
    names: dict[str, None] = {}
    for number, row in numbered:
        if isinstance(row, Mapping):
            record = _flatten(row)
            names.update(dict.fromkeys(record))
            row = [record.get(name) for name in names]
        if isinstance(row, str | bytes) or not isinstance(row, Iterable):
            raise InputError(f"row {number} of {origin} is {row!r:.40}, not a list of cells or a record")
        cells = [_text(cell, f"row {number} of {origin}") for cell in row]
        if any(cell.strip() for cell in cells):
            rows.append(Row(number, cells))
    return Table(origin, rows, list(names) or None)


def _flatten(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Lift inner records, as in Hugging Face's `{"translation": {"en": ..., "de": ...}}`."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        inner = _flatten(value) if isinstance(value, Mapping) else {str(name): value}
        flat.update({f"{name}.{key}" if key in flat else key: cell for key, cell in inner.items()})
    return flat


def _text(cell: object, place: str) -> str:
    if cell is None or (isinstance(cell, float) and cell != cell):  # pandas marks a gap with NaN
        return ""
    text = str(cell).replace("\r\n", "\n")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{place} holds half of a surrogate pair, which is not a character")
    return text


def _detect_delimiter(text: str) -> str:
    from clevercsv import Detector

    dialect = Detector().detect(text[:_DIALECT_SAMPLE], delimiters=["\t", ",", ";", "|"]) if text else None
    return str((dialect and dialect.delimiter) or ",")


def _delimited_rows(text: str, delimiter: str, origin: str) -> Iterable[tuple[int, list[str]]]:
    # Corpora such as Tatoeba do not quote, though a sentence may begin with a quotation mark. So between
    # tabs the marks are syntax only if every one of them is placed as a spreadsheet would place it.
    if delimiter == "\t" and '"' in _QUOTED_CELL.sub("", text):
        yield from enumerate((line.split("\t") for line in split_lines(text)), 1)
        return
    lines = (line + "\n" for line in split_lines(text))
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"row {number} of {origin} is not valid CSV ({error}): check its quotes") from None


def _json_rows(text: str, origin: str) -> Iterable[tuple[int, Any]]:
    for number, line in enumerate(split_lines(text), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} of {origin} is not one JSON record: {error.msg}") from None


def _workbook_rows(data: bytes, origin: str) -> Iterable[tuple[int, Any]]:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(io.BytesIO(data), data_only=True)
    except Exception as error:  # a damaged workbook fails in zipfile, XML or openpyxl itself
        raise InputError(f"{origin} is not an .xlsx workbook: {error}") from None
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    tables = [sheet for sheet in sheets if sheet.max_column > 1] or sheets[:1]
    if len(tables) > 1:
        titles = ", ".join(sheet.title for sheet in tables)
        raise InputError(f"{origin} has tables on several sheets ({titles}): save the one you want by itself")
    return enumerate(tables[0].iter_rows(values_only=True), 1)


def _workbook_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    from openpyxl import Workbook

    workbook, data = Workbook(), io.BytesIO()
    for number, row in enumerate(rows, 1):
        for column, value in enumerate(row, 1):
            if isinstance(value, str):
                legal = re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f]", "\ufffd", value)  # XML cannot hold these
                workbook.active.cell(number, column, legal).data_type = "s"  # "=1+1" is text, not a formula
            else:
                workbook.active.cell(number, column, value)
    workbook.save(data)
    return data.getvalue()
