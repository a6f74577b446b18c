"""A look at a sample of a table's rows, by which its columns are told apart."""

from random import Random
from typing import NamedTuple

from numbaformer.data.columns import without_titles
from numbaformer.data.labels import label_key
from numbaformer.data.sources import ColumnChoice, Data, Reading, one_table
from numbaformer.data.table import Table
from numbaformer.errors import InputError

_SAMPLE = 5000  # rows, from all over the table's head


class Survey(NamedTuple):
    top: list[str]  # the names, or row 1
    cells: dict[int, list[str]]  # of each column that has any: those that are not blank, in lower case


def open_table(data: Data, reading: Reading) -> Table:
    """Without any title above it."""
    table = one_table(data, reading)
    if not table.rows:
        raise InputError(f"{table.origin} has no rows of data")
    return table if table.names else table._replace(rows=without_titles(table, reading.header))


def survey(table: Table, header: bool | None, wanted: str) -> Survey:
    """`wanted` says what a row should hold."""
    top = [name.strip() for name in table.names or table.rows[0].cells]
    body = table.rows[int(table.names is None and header is not False and len(table.rows) > 1) :]
    sample = table._replace(rows=Random(0).sample(body, _SAMPLE) if len(body) > _SAMPLE else body)
    cells = {i: filled for i in range(len(top)) if (filled := list(filter(None, column(sample, i))))}
    if len(cells) < 2:
        raise InputError(
            f"{table.origin} has one column. Give a table with {wanted} in each row, "
            "between commas, semicolons or tabs"
        )
    return Survey(top, cells)


def column(table: Table, index: int) -> list[str]:
    return [label_key(row.cells[index]) if 0 <= index < len(row.cells) else "" for row in table.rows]


def are_short(cells: list[str]) -> bool:
    joined = "".join(cells)
    return len(joined) < 16 * len(cells) and joined.count(" ") < 1.5 * len(cells)


def could_be_labels(cells: list[str]) -> bool:
    """Whether there are few values, and short ones."""
    return len(set(cells)) <= min(50, len(cells) // 3) and are_short(cells)


def listed(columns: ColumnChoice) -> list[str]:
    return [str(item).strip() for item in (columns.split(",") if isinstance(columns, str) else columns)]
