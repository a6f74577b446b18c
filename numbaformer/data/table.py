"""What every reader gives: rows of cells. A cell is text, unless the file holds a list or an object there."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from numbaformer.errors import InputError
from numbaformer.text.unicode import check_characters

_HEAD = 50_000  # rows
_MANY_KEYS, _RARE_KEY = 200, 0.01  # among more keys than this, one in fewer of the records is no column
_GAPS = "NoneType", "NAType", "NaTType"  # the types of no value, in Python and in pandas

Cell: TypeAlias = str | list[Any] | dict[str, Any]
Record: TypeAlias = dict[str, Cell]


class CellError(InputError):
    """What a row has that cannot be used, and why not. Whoever knows the row adds the place."""

    def __init__(self, found: str, why: str = "") -> None:
        self.found, self.why = found, why
        super().__init__(found + why)

    def at(self, row: "Row", origin: str) -> InputError:
        return InputError(f"row {row.number} of {origin} has {self}")


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: list[Any]  # each a `Cell`
    stored: Any = None  # the record or the typed cells that the file holds, if they are not plain text


class Table(NamedTuple):
    """The rows that are not blank. Only records, such as JSON objects, come with their `names`.

    `rows` are the first, which settle the header and the columns. The `rest` is read once, as it is used.
    """

    origin: str
    rows: list[Row]
    names: list[str] | None = None
    rest: Iterable[Row] = ()
    paths: Sequence[tuple[str, ...]] = ()  # the keys that lead to each column of a record


def cell_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if type(cell).__name__ in _GAPS or (isinstance(cell, float | np.floating) and cell != cell):  # NaN
        return ""
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=_plain)
    return cell_text(cell.tolist()) if getattr(cell, "ndim", 0) else str(cell)  # type: ignore[attr-defined]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers stay numbers


def tabulate(
    origin: str, numbered: Iterable[tuple[int, Any]], show: Callable[[Any], str] = cell_text
) -> Table:
    """From each row's number, and its cells or its record. `show` gives a cell's text."""
    rest = iter(numbered)
    head = list(islice(rest, _HEAD))
    paths = _paths([row for _, row in head if isinstance(row, Mapping)])

    def rows(part: Iterable[tuple[int, Any]]) -> Iterator[Row]:
        for number, stored in part:
            if isinstance(stored, list | tuple):
                values: Iterable[Any] = stored
            elif isinstance(stored, Mapping):
                values = list(map(dict(_fields(stored)).get, paths))
            elif isinstance(stored, Iterable) and not isinstance(stored, str | bytes):
                values = stored = list(stored)
            else:
                raise InputError(
                    f"row {number} of {origin} is {stored!r:.40}, not a list of cells or a record"
                )
            cells: list[Any] = list(map(show, values))
            if (joined := "".join(cells)).strip():
                check_characters(joined, f"row {number} of {origin}")
                is_plain = cells == stored
                if not is_plain and ("[" in joined or "{" in joined):
                    cells = list(map(_cell, values, cells))
                yield Row(number, cells, None if is_plain else stored)

    later = rows(rest)
    first = list(rows(head)) or list(islice(later, 1))
    return Table(origin, first, _names(paths) or None, later, paths)


def all_rows(table: Table) -> Iterator[Row]:
    return chain(table.rows, table.rest)


def stored_value(table: Table, row: Row, index: int) -> Any:
    """A cell as the file or the caller has it, with its type and its line ends."""
    if isinstance(row.stored, Mapping):
        return dict(_fields(row.stored)).get(table.paths[index])
    return (row.stored or row.cells)[index]


def stored_text(table: Table, row: Row, index: int | None, text: str) -> str:
    """A cell's `text` with any carriage returns that it was stored with, which offsets count too."""
    if index is None or "\n" not in text:
        return text
    stored = stored_value(table, row, index)
    return stored if isinstance(stored, str) and cell_text(stored) == text else text


def _cell(value: Any, text: str) -> Any:
    """A list or an object keeps its structure, in the plain types that JSON has."""
    is_structure = type(value) in (list, tuple, dict) or int(getattr(value, "ndim", 0)) > 0
    return json.loads(text) if is_structure else text


def _fields(record: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Inner records are lifted, as in Hugging Face's `{"translation": {"en": ..., "de": ...}}`."""
    for key, value in record.items():
        if not (above and isinstance(value, dict)):  # a top-level object is a column too
            yield (*above, str(key)), value
        if isinstance(value, dict):
            yield from _fields(value, (*above, str(key)))


def _paths(records: list[Mapping[Any, Any]]) -> list[tuple[str, ...]]:
    """Keys that differ from row to row are data: a column for each would take quadratic time."""
    counts = Counter(path for record in records for path, _ in _fields(record))
    least = _RARE_KEY * len(records) if len(counts) > _MANY_KEYS else 0
    return [path for path, count in counts.items() if count > least]


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """An inner key goes by its own name, unless a top-level key or an earlier inner one has that."""
    owners: dict[str, tuple[str, ...]] = {}
    for path in sorted(paths, key=lambda path: len(path) > 1):
        owners.setdefault(path[-1], path)
    return [path[-1] if owners[path[-1]] == path else ".".join(path) for path in paths]
