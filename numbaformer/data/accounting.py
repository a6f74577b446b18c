"""Settling a table's columns: each has a role, or is named as unused, or stops the run."""

from collections.abc import Iterable
from itertools import product

from numbaformer.data import names
from numbaformer.data.binding import Binding, bind, bind_chosen
from numbaformer.data.columns import Column
from numbaformer.data.report import LoadReport
from numbaformer.data.roles import Schema
from numbaformer.data.sources import Reading, Remembered
from numbaformer.errors import InputError


def settle(
    origin: str,
    columns: list[Column],
    schema: Schema,
    reading: Reading,
    report: LoadReport,
    read_by_layouts: Iterable[str] = (),
) -> Binding:
    """Give each role its columns, and account for the others."""
    filled = [column for column in _outside(columns, set(read_by_layouts)) if column.filled]
    chosen = [[_find(part, columns, origin) for part in parts] for parts in reading.chosen]
    recalled = _recalled(reading.remembered, columns)
    binding = bind_chosen(chosen, schema) if chosen else bind(filled, schema, recalled)
    if binding is None:
        raise InputError(_unclear(origin, columns, schema))

    parents = {column.parent for column in binding.used}
    others = _outside(filled, {column.key for column in binding.used})
    unused = [column for column in others if column.key not in parents]
    report.columns = binding.titles
    report.unused = [column.title for column in unused if column.parent in parents | {""}]
    report.remembered = _to_remember(binding, unused if reading.chosen else None, len(columns))
    if not chosen:
        ignored = reading.remembered["ignored"] if reading.remembered else []
        _check_unused([column for column in unused if column.key not in ignored], binding, origin)
    return binding


def _check_unused(unused: list[Column], binding: Binding, origin: str) -> None:
    objects = {column.parent for column in unused}  # which are judged by their fields
    for column, doubt in product(unused, binding.shape.doubts):
        if (column.key not in objects or column.holds_turns) and (reason := doubt(column)):
            raise InputError(
                f"the column {_shown(column)} of {origin} {reason}, and would not be read. If it does not "
                f"matter, give --columns {','.join(binding.titles)}. Otherwise keep only the rows to learn "
                "from, or join it to a text with + in --columns"
            )


def _find(asked: str, columns: list[Column], origin: str) -> Column:
    exact = [column for column in columns if asked in (column.name, column.path)]
    found = exact or [column for column in columns if names.folded(column.name) == names.folded(asked)]
    if len(found) > 1:
        raise InputError(f"{origin} has {len(found)} columns called {asked!r}: choose one by its number")
    numbered = [column for column in columns if column.number and str(column.number) == asked]
    if not (found := found or numbered):
        titles = ", ".join(column.title for column in columns)
        raise InputError(f"{origin} has no column {asked!r}: it has {titles:.200}")
    return found[0]


def _outside(columns: list[Column], keys: set[str]) -> list[Column]:
    """Those that neither have one of the keys nor lie inside an object that has."""
    return [column for column in columns if not keys & {column.key, column.parent}]


def _recalled(remembered: Remembered | None, columns: list[Column]) -> dict[str, list[Column]]:
    """A column with no name is known again only in a table as wide as the one that it was in."""
    if not remembered:
        return {}
    present = {each.key: each for each in columns if each.name or len(columns) == remembered["width"]}
    roles = remembered["roles"].items()
    return {role: [present[key] for key in keys] for role, keys in roles if present.keys() >= set(keys)}


def _to_remember(binding: Binding, ignored: list[Column] | None, width: int) -> Remembered | None:
    """A place is worth remembering only if the user chose it, which `ignored` tells."""
    if ignored is None and not all(column.name for column in binding.used):
        return None
    roles = {role: [column.key for column in group] for role, group in binding.columns.items()}
    return Remembered(roles=roles, ignored=[column.key for column in ignored or ()], width=width)


def _unclear(origin: str, columns: list[Column], schema: Schema) -> str:
    if len(columns) == 1 and all(len(shape.roles) > 1 for shape in schema.shapes):
        return f"{origin} has one column, where {schema.usage} is needed: check it, or give its --delimiter"
    shown = "; ".join(map(_shown, columns[:20])) + ("; …" if len(columns) > 20 else "")
    return f"it is not clear which columns of {origin} to read: give --columns {schema.usage}. It has {shown}"


def _shown(column: Column) -> str:
    example = f"such as {column.texts[0]!r:.40}" if column.filled else "blank"
    return f"{column.path or column.title:.60} ({example})"
