"""Sentence pairs, from two line-aligned files, one table or rows in memory."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numbaformer.errors import InputError
from numbaformer.text.columns import ColumnChoice, select
from numbaformer.text.lines import FilePath, read_lines
from numbaformer.text.tables import TABLE_SUFFIXES, read_table, suffix, table_of

Data: TypeAlias = FilePath | Iterable[Any]
"""A path, a list of paths, or rows in memory (sequences of cells, or mappings)."""


@dataclass(frozen=True)
class Reading:
    """How to read files. What is None is worked out from the file."""

    columns: ColumnChoice | None = None
    header: bool | None = None
    encoding: str | None = None


class Pair(NamedTuple):
    source: str
    target: str
    line: int  # counted from 1


def paths_of(data: Data) -> list[str] | None:
    """The files that `data` names, or None if it is rows in memory."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(items, list | tuple) and items and all(isinstance(i, str | os.PathLike) for i in items):
        return [os.fspath(item) for item in items]
    return None


def read_pairs(data: Data, reading: Reading) -> list[Pair]:
    """Every pair that has text on either side, without the white space round it."""
    paths = paths_of(data)
    if paths is not None and len(paths) > 2:
        raise InputError(f"give two line-aligned files or one table, not {len(paths)} files")
    if paths is not None and len(paths) == 2:
        pairs = _read_aligned(paths, reading)
    else:
        if paths is None and (isinstance(data, os.PathLike) or not isinstance(data, Iterable)):
            raise InputError(f"data must be a path, a list of paths or rows, not {type(data).__name__}")
        table = read_table(paths[0], reading.encoding) if paths else table_of(_records(data))
        _, rows, values = select(table, 2, reading.columns, reading.header)
        pairs = [Pair(cells[0], cells[1], row.number) for row, cells in zip(rows, values, strict=True)]
    pairs = [pair for pair in pairs if pair.source or pair.target]
    if not pairs:
        raise InputError(f"there are no sentence pairs in {' and '.join(paths or ['the data'])}")
    return pairs


def _records(rows: Any) -> Any:
    """A pandas data frame iterates over its column names, not its rows."""
    return rows.to_dict("records") if hasattr(rows, "iloc") else rows


def _read_aligned(paths: list[str], reading: Reading) -> list[Pair]:
    if reading.columns is not None:
        raise InputError("--columns applies to one table, not to two line-aligned files")
    if all(suffix(path) in TABLE_SUFFIXES for path in paths):
        raise InputError(
            f"{paths[0]} and {paths[1]} are named as tables: give one table, and any validation data after "
            "--valid. If they are line-aligned text, name them .txt"
        )
    sources, targets = ([line.strip() for line in read_lines(path, reading.encoding)] for path in paths)
    shorter = min(len(sources), len(targets))
    if any(sources[shorter:]) or any(targets[shorter:]):
        raise InputError(
            f"{paths[0]} has {len(sources)} lines but {paths[1]} has {len(targets)}: "
            "each line of one must translate the same line of the other"
        )
    pairs = [Pair(sources[i], targets[i], i + 1) for i in range(shorter)]
    return pairs[1:] if reading.header else pairs
