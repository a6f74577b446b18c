"""What every reader gives: rows of cells, as text."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.unicode import check_characters

_HEAD = 50_000  # rows
_MANY_KEYS, _RARE_KEY = 200, 0.01  # among more keys than this, one in fewer of the records is no column


class Row(NamedTuple):
    number: int  # as an editor or a spreadsheet shows it
    cells: list[str]
    stored: Any = None  # the record or the typed cells that the file holds, if they are not plain text


class Table(NamedTuple):
    """The rows that are not blank. Only records, such as JSON objects, come with their `names`.

    `rows` are the first, which settle the header and the columns. The `rest` is read once, as it is used.
    """

    origin: str
    rows: list[Row]
    names: list[str] | None = None
    rest: Iterable[Row] = ()
    paths: Sequence[str] = ()  # each column's name in full, such as `reply.text`


def cell_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if cell is None or (isinstance(cell, float) and cell != cell):  # pandas marks a gap with NaN
        return ""
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return cell_text(cell.tolist()) if getattr(cell, "ndim", 0) else str(cell)  # type: ignore[attr-defined]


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
                values = map(dict(_leaves(stored)).get, paths)
            elif isinstance(stored, Iterable) and not isinstance(stored, str | bytes):
                values = stored = list(stored)
            else:
                raise InputError(
                    f"row {number} of {origin} is {stored!r:.40}, not a list of cells or a record"
                )
            cells = list(map(show, values))
            if (joined := "".join(cells)).strip():
                check_characters(joined, f"row {number} of {origin}")
                yield Row(number, cells, None if cells == stored else stored)

    later = rows(rest)
    first = list(rows(head)) or list(islice(later, 1))
    return Table(origin, first, _names(paths) or None, later, [".".join(path) for path in paths])


def all_rows(table: Table) -> Iterator[Row]:
    return chain(table.rows, table.rest)


def _leaves(record: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Inner records are lifted, as in Hugging Face's `{"translation": {"en": ..., "de": ...}}`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, str(key)))
        else:
            yield (*above, str(key)), value


def _paths(records: list[Mapping[Any, Any]]) -> list[tuple[str, ...]]:
    """Keys that differ from row to row are data: a column for each would take quadratic time."""
    counts = Counter(path for record in records for path, _ in _leaves(record))
    least = _RARE_KEY * len(records) if len(counts) > _MANY_KEYS else 0
    return [path for path, count in counts.items() if count > least]


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """An inner key goes by its own name, unless a top-level key or an earlier inner one has that."""
    owners: dict[str, tuple[str, ...]] = {}
    for path in sorted(paths, key=lambda path: len(path) > 1):
        owners.setdefault(path[-1], path)
    return [path[-1] if owners[path[-1]] == path else ".".join(path) for path in paths]
