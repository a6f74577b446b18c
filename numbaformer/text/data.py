"""What a task may be given as its data: files, or rows in memory."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from numbaformer.errors import InputError
from numbaformer.text.columns import ColumnChoice
from numbaformer.text.lines import FilePath, composed
from numbaformer.text.tables import Table, read_table, table_of

Data: TypeAlias = FilePath | Iterable[Any]
"""A path, a list of paths, or rows in memory (sequences of cells, or mappings)."""


@dataclass(frozen=True)
class Reading:
    """How to read files. What is None is worked out from the file."""

    columns: ColumnChoice | None = None
    header: bool | None = None
    encoding: str | None = None
    composes: bool = True

    def spelled(self, text: str) -> str:
        return composed(text) if self.composes else text


def paths_of(data: Data) -> list[str] | None:
    """The files that `data` names, or None if it is rows in memory."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(items, list | tuple) and items and all(isinstance(i, str | os.PathLike) for i in items):
        return [os.fspath(item) for item in items]
    return None


def rows_of(data: Any) -> Iterable[Any]:
    """Data in memory. A pandas data frame would iterate over its column names, not its rows."""
    if not isinstance(data, Iterable):
        raise InputError(f"data must be a path, a list of paths or rows, not {type(data).__name__}")
    rows: Iterable[Any] = data.to_dict("records") if hasattr(data, "to_dict") else data
    return rows


def one_table(data: Data, reading: Reading) -> Table:
    paths = paths_of(data)
    if paths is not None and len(paths) > 1:
        raise InputError(f"give one table, not {len(paths)} files. Validation data goes after --valid")
    return read_table(paths[0], reading.encoding) if paths else table_of(rows_of(data))
