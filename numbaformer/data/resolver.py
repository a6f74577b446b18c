"""From a table to a task's examples, by four rules.

1. A layout is recognised whole, or not at all. Place decides only without names or other columns.
2. A list or an object never becomes text by accident.
3. Every column is used or is named as unused. One that may change what a row means stops the run.
4. A model remembers its columns.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from numbaformer.data import names
from numbaformer.data.accounting import settle
from numbaformer.data.binding import Binding
from numbaformer.data.columns import Column, columns_of
from numbaformer.data.headers import with_names
from numbaformer.data.layouts import LeftOut, ToolLayout
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Role, Schema, as_text
from numbaformer.data.sources import Reading, Remembered
from numbaformer.data.table import Cell, CellError, Record, Row, Table, cell_text
from numbaformer.errors import InputError

Records: TypeAlias = Iterable[tuple[Row, Record]]


class Resolved(NamedTuple):
    table: Table  # with its header as its names
    binding: Binding
    rows: Iterator[tuple[Row, list[Any]]]  # with a value for each role


def resolve(
    table: Table, schema: Schema, reading: Reading, report: LoadReport, labels: Collection[str] = ()
) -> Resolved:
    """The first rows settle the columns. The rest are read as they are asked for.

    `labels` are those that a model knows, which a header would not hold.
    """
    table = under_header(table, schema, reading, labels)
    columns = columns_of(table)
    keys = [column.key for column in columns]
    head: Records = [(row, dict(zip(keys, row.cells, strict=False))) for row in table.rows]
    rest: Records = ((row, dict(zip(keys, row.cells, strict=False))) for row in table.rest)

    read_by_layouts = set[str]()
    for layout in schema.layouts:
        if (read := _fields_read(layout, columns, reading, table.origin)) is not None:
            head = list(_rewritten(head, layout, table.origin, report))
            rest = _rewritten(rest, layout, table.origin, report)
            if not head:
                raise InputError(f"no row of {table.origin} is left: {', or '.join(report.left_out)}")
            columns = _resurveyed(columns, [record for _, record in head])
            read_by_layouts |= read
            report.layouts.append(f"{layout.name} ({', '.join(sorted(read))})" if read else layout.name)

    binding = settle(table.origin, columns, schema, reading, report, read_by_layouts)
    rows = _values(chain(head, rest), binding, len(keys), table.origin, bool(reading.chosen))
    return Resolved(table, binding, rows)


def under_header(table: Table, schema: Schema, reading: Reading, labels: Collection[str] = ()) -> Table:
    is_named = any(not part.isdecimal() for parts in reading.chosen for part in parts)
    header = True if is_named and reading.header is None else reading.header
    table = with_names(table, header, expected_names(schema, reading), labels)
    if not table.rows:
        raise InputError(f"{table.origin} has no rows of data")
    return table


def expected_names(schema: Schema, reading: Reading) -> Callable[[str], bool]:
    """A test for the name of a column that the task looks for, or that its model was trained on."""
    patterns = "|".join(each for shape in schema.shapes for role in shape.roles for each in role.called)
    roles = reading.remembered["roles"].values() if reading.remembered else ()
    remembered = {key for keys in roles for key in keys}
    return lambda name: names.folded(name) in remembered or (len(name) > 1 and names.matches(patterns, name))


def _fields_read(layout: ToolLayout, columns: list[Column], reading: Reading, origin: str) -> set[str] | None:
    """None if the table is not in this layout, or if the user has chosen what to do with its fields."""
    try:
        read = layout.recognise({column.key: column for column in columns if column.filled})
    except CellError as error:
        raise InputError(f"{origin} has {error}") from None
    if read is None or (reading.chosen and layout.is_optional):
        return None
    named = {names.folded(part) for parts in reading.chosen for part in parts}
    chosen = {column.key for column in columns if named & {column.key, str(column.number)}}
    remembered = reading.remembered or Remembered(roles={}, ignored=[], width=0)
    chosen.update(*remembered["roles"].values(), remembered["ignored"] if layout.is_optional else ())
    return None if read & chosen else read


def _rewritten(records: Records, layout: ToolLayout, origin: str, report: LoadReport) -> Records:
    for row, record in records:
        try:
            yield from [(row, each) for each in layout.rewrite(record)]
        except LeftOut as reason:
            report.rows += 1
            report.left_out[str(reason)].append(row.number)
        except CellError as error:
            raise error.at(row, origin) from None


def _resurveyed(columns: list[Column], records: list[Record]) -> list[Column]:
    known = {column.key: column for column in columns}
    found = []
    for key in dict.fromkeys(chain(known, *records)):
        cells = [record.get(key, "") for record in records]
        found.append(replace(known[key], cells=cells) if key in known else Column(key, key, 0, cells))
    return found


def _values(
    records: Records, binding: Binding, width: int, origin: str, is_chosen: bool
) -> Iterator[tuple[Row, list[Any]]]:
    readers = [_reader(role, binding.columns[role.name], is_chosen) for role in binding.shape.roles]
    needed = max(column.number for column in binding.used)
    for row, record in records:
        cells = row.cells
        if len(cells) != width and (len(cells) < needed or "".join(map(cell_text, cells[width:])).strip()):
            raise InputError(
                f"row {row.number} of {origin} has {len(cells)} cell(s) where others have {width}: "
                "look for a missing delimiter, or one inside a cell that is not quoted"
            )
        try:
            yield row, [read(record) for read in readers]
        except CellError as error:
            raise error.at(row, origin) from None


def _reader(role: Role, columns: list[Column], is_chosen: bool) -> Callable[[Record], Any]:
    """A function from a record to the role's value."""
    # Several texts in a cell may be alternatives, so they are one answer in JSON only if the user says so.
    could_be_json = role.takes_objects and not columns[0].holds_turns
    could_be_json = could_be_json and any(len(items) > 1 for items in columns[0].lists)

    def read(record: Record, column: Column, convert: Callable[[Cell], Any] = role.read) -> Any:
        cell = record.get(column.key, "")
        try:
            return convert(cell_text(cell) if could_be_json and is_chosen else cell)
        except CellError as error:
            advice = ". Give each its own row, or choose the column with --columns to learn it as JSON"
            why = error.why + advice if could_be_json else error.why
            raise CellError(f"{error.found} in the column {column.title}", why) from None

    def join(record: Record) -> Any:
        values = [read(record, column) for column in columns]
        if all(isinstance(value, str) for value in values):
            return " ".join(values).strip()
        # Only texts can be joined, so a role whose values are no texts reads them once they are one.
        return role.read(" ".join(read(record, column, as_text) for column in columns).strip())

    if role.takes_many:
        return lambda record: [read(record, column) for column in columns]
    if len(columns) == 1:
        return lambda record: read(record, columns[0])
    return join
