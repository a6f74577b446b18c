"""A file for each tool's way of laying out its records. A task's schema lists those that it reads."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from numbaformer.data.columns import Column
from numbaformer.data.table import Record

Columns: TypeAlias = Mapping[str, Column]
"""Those that hold anything, by their names in lower case."""


class LeftOut(Exception):
    """The record is no example. The message says why."""


class ToolLayout(NamedTuple):
    """`recognise` gives None for another layout, or else the fields that `rewrite` accounts for.

    `rewrite` gives what the record would be in a plain table.
    """

    name: str
    recognise: Callable[[Columns], set[str] | None]
    rewrite: Callable[[Record], Iterable[Record]]
    is_optional: bool = False  # whether `--columns` turns it off
