"""What a task may be given as its data: files, or rows in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from numbaformer.data.readers import delimited, read_table
from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError
from numbaformer.files import FilePath

Data: TypeAlias = FilePath | Iterable[Any]
"""A path, a list of paths, rows in memory (sequences of cells, or mappings), or a data frame."""

ColumnChoice: TypeAlias = str | Sequence[str | int]
"""`"A,B"` or `["A", "B"]`: header names or numbers from 1, the target last. `A+B` joins two columns."""

_FEWEST_TEXTS = 10  # fewer strings are taken for paths, which may be misspelled


class Remembered(TypedDict):
    """The columns that a model was trained on, by their keys."""

    roles: dict[str, list[str]]
    ignored: list[str]  # those that `--columns` left out
    width: int  # of the table


@dataclass(frozen=True)
class Reading:
    """How to read files. What is None is worked out from the file."""

    columns: ColumnChoice | None = None
    header: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None
    remembered: Remembered | None = None

    @property
    def chosen(self) -> list[list[str]]:
        """Each item of `columns`, as the columns that it joins."""
        items = self.columns.split(",") if isinstance(self.columns, str) else self.columns or ()
        return [[part.strip() for part in str(item).split("+")] for item in items]

    def table(self, path: FilePath, plain: Format = delimited.FORMAT) -> Table:
        return read_table(Source(path, self.encoding, self.delimiter), plain)


def paths_of(data: Data) -> list[str] | None:
    """The files that `data` names, or None if it is rows in memory."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(items, list | tuple) and items and all(isinstance(i, str | os.PathLike) for i in items):
        return [os.fspath(item) for item in items]
    return None


def with_texts_as_a_column(data: Data) -> Data:
    """For a job that can learn from texts alone: a list or a series of strings, unless they name files."""
    items = data.tolist() if getattr(data, "ndim", 0) == 1 and hasattr(data, "tolist") else data
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return data
    names_files = len(items) < _FEWEST_TEXTS or os.path.exists(items[0])
    return data if names_files else {"text": items}


def records_of(data: Any) -> list[dict[Any, Any]] | None:
    """The rows of a data frame or of a mapping of columns, which would iterate over its columns."""
    if hasattr(data, "column_names") and hasattr(data, "to_pydict"):  # Arrow
        data = data.to_pydict()
    elif hasattr(data, "column_names") and hasattr(data, "to_dict"):  # Hugging Face's datasets
        data = data.to_dict()
    elif hasattr(data, "columns") and hasattr(data, "to_dict"):  # pandas and Polars
        data = {name: data[name] for name in data.columns}
    if not isinstance(data, Mapping):
        return None
    columns = {
        name: list(c) for name, c in data.items() if isinstance(c, Iterable) and not isinstance(c, str)
    }
    if len(columns) != len(data) or len(set(map(len, columns.values()))) > 1:
        raise InputError("a mapping must give each column's cells, in lists of one length")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def rows_of(data: Any) -> Iterable[Any]:
    if (records := records_of(data)) is not None:
        return records
    if not isinstance(data, Iterable):
        raise InputError(f"data must be a path, a list of paths or rows, not {type(data).__name__}")
    return data


def one_table(data: Data, reading: Reading) -> Table:
    paths = paths_of(data)
    if paths is not None and len(paths) > 1:
        raise InputError(f"give one table, not {len(paths)} files: join their rows in one")
    return reading.table(paths[0]) if paths else tabulate("the data", enumerate(rows_of(data), 1))
