"""Labels as a vector of 0 and 1, as scikit-learn and transformers take them. Each place is a label.

Only the labels' own column is read so, since a table may hold other such vectors, as `attention_mask` is.
"""

from typing import Any

from numbaformer.data.columns import Column
from numbaformer.data.labels import as_list
from numbaformer.errors import InputError


def holds_vectors(column: Column, origin: str) -> bool:
    if not column.lists or not all(map(_is_vector, column.lists)):
        return False
    if len(set(map(len, column.lists))) > 1:
        raise InputError(f"{origin} has vectors of 0 and 1 of several lengths in the column {column.title}")
    return True


def places(cell: str) -> str:
    """From `[0, 1, 1]` to `[1, 2]`. Any other cell stays as it is."""
    items = as_list(cell) or []
    return str([place for place, item in enumerate(items) if item]) if _is_vector(items) else cell


def _is_vector(items: list[Any]) -> bool:
    return len(items) > 1 and all(item in (0, 1) for item in items)
