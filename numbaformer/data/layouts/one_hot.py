"""Labels as a vector of 0 and 1, as scikit-learn and transformers take them. Each place is a label."""

from typing import Any

from numbaformer.data.labels import as_list
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Record


def _is_vector(items: list[Any]) -> bool:
    return len(items) > 1 and all(item in (0, 1) for item in items)


def _recognise(columns: Columns) -> set[str] | None:
    for column in columns.values():
        if column.lists and all(map(_is_vector, column.lists)):
            if len(set(map(len, column.lists))) > 1:
                raise CellError(f"vectors of 0 and 1 of several lengths in the column {column.title}")
            return set()
    return None


def _places(record: Record) -> list[Record]:
    found = dict(record)
    for key, cell in record.items():
        if (items := as_list(cell)) and _is_vector(items):
            found[key] = [place for place, item in enumerate(items) if item]
    return [found]


LAYOUT = ToolLayout("vectors of 0 and 1", _recognise, _places)
