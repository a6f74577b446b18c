"""Texts with labels: one in a cell, a list of them, or a column of 0 and 1 for each."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from numbaformer.data import doubts, names
from numbaformer.data.columns import FLAGS, Column
from numbaformer.data.labels import label_key
from numbaformer.data.layouts import doccano, label_studio, one_hot, prodigy
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved, resolve
from numbaformer.data.roles import FIRST, SECOND, TEXT, Role, Schema, Shape, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.data.table import Cell, CellError, cell_text, stored_value
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

Labelled = tuple[tuple[str, ...], str, int]
"""One text or a pair, the label's cell, and the line."""


def _label(cell: Cell) -> str:
    if isinstance(cell, dict):
        raise CellError(f"{cell_text(cell):.60}", ", which is not a label or a list of labels")
    return cell_text(cell).strip()


def _flag(cell: Cell) -> bool:
    if (key := label_key(cell_text(cell))) not in FLAGS:
        raise CellError(f"{cell!r:.40}", ", not 0 or 1")
    return FLAGS[key]


def _holds_names(column: Column) -> bool:
    holds_spans = any(isinstance(item, dict) for items in column.lists for item in items)
    return not (holds_spans or column.holds_stamps)


def _find_label(known: set[str], columns: list[Column]) -> list[Column]:
    """The column with labels that the model knows, or with lists of names, or with few values."""

    def variety(column: Column) -> tuple[int, bool, int]:
        distinct = len(column.values)
        return distinct if distinct > 1 else len(column.filled), not column.is_short, -column.number

    columns = list(filter(_holds_names, columns))
    familiar = [each for each in columns if 2 * len(each.values & known) > len(each.values)]
    lists = [each for each in columns if each.lists]
    few = [each for each in columns if each.could_be_labels]
    few = [each for each in few if not (each.holds_numbers and "." in "".join(each.values))]  # not fractions
    if len(few) == len(columns) == 2 and not few[0].name:  # then the other is the text, however short
        few = []
    return familiar or lists or few or sorted(columns, key=variety)[:1]


def _find_flags(columns: list[Column]) -> list[Column]:
    flags = [column for column in columns if column.holds_flags or not column.filled]
    flags = [column for column in flags if not column.is_called(doubts.VERDICT)]
    has_label = any(column.is_called(names.LABEL) for column in columns)
    return flags if len(flags) > 1 and not has_label else []


LABEL = Role("label", ("labels?", names.LABEL), _label, partial(_find_label, set()), _holds_names)
_FLAGS = Role("flags", (), _flag, _find_flags, never, takes_many=True)


def label_roles(known: set[str]) -> tuple[Role, Role]:
    """Of columns of 0 and 1, and of one column of labels, which the `known` labels' keys help to find."""
    return _FLAGS, LABEL._replace(find=partial(_find_label, known))


def _schema(known: set[str]) -> Schema:
    roles = [(*texts, label) for texts in ([TEXT], [FIRST, SECOND]) for label in label_roles(known)]
    return Schema(
        [Shape(each, doubts.OF_LABELS) for each in roles],
        "TEXT,LABEL or TEXT,TEXT,LABEL (or for LABEL, several columns of 0 and 1)",
        (*label_studio.LAYOUTS, prodigy.LAYOUT, doccano.LABELS),
    )


@each_table
def read_labelled(
    data: Data, reading: Reading, report: LoadReport, known: Sequence[str] = ()
) -> Iterator[Labelled]:
    """Every row. The `known` labels, if there are any yet, help to find their column."""
    keys = set(map(label_key, known))
    yield from labelled_rows(
        resolve(one_table(data, reading), _schema(keys), reading, report, keys), data, report
    )


def labelled_rows(
    resolved: Resolved, data: Data, report: LoadReport, as_input: Callable[[str], str] = composed
) -> Iterator[Labelled]:
    """Several columns of 0 and 1 become one cell, which lists the names of those that are 1."""
    flags = [column.title for column in resolved.binding.columns.get("flags", ())]
    report.has_flags = bool(flags)
    has_vectors = one_hot.holds_vectors(resolved.binding.used[-1], resolved.table.origin)
    if has_vectors:
        report.layouts.append("vectors of 0 and 1")
    if paths_of(data) is None and not flags:
        report.label_type = _label_type(resolved)
    for row, (*texts, label) in resolved.rows:
        if flags:
            label = json.dumps(list(compress(flags, label)), ensure_ascii=False)
        elif has_vectors:
            label = one_hot.places(label)
        report.rows += 1
        yield tuple(map(as_input, texts)), composed(label), row.number


def complete(rows: Iterable[Labelled], report: LoadReport) -> Iterator[Labelled]:
    """The rows that have a text and a label."""
    kept = 0
    for texts, label, line in rows:
        if label and any(texts):
            kept += 1
            yield texts, label, line
        else:
            report.left_out[f"there is no {'text' if label else 'label'}"].append(line)
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text and a label")


def _label_type(resolved: Resolved) -> str | None:
    """`int`, `float` or `bool`, if the caller's labels are all of that type."""
    table, [column, *joined] = resolved.table, resolved.binding.columns["label"]
    if joined or column.index is None:
        return None
    values: list[Any] = []
    for row in table.rows:
        if len(row.cells) > column.index and row.cells[column.index] != "":
            value = stored_value(table, row, column.index)
            values += list(value) if isinstance(row.cells[column.index], list) else [value]
    kinds = {np.asarray(each).dtype.kind for each in {type(value): value for value in values}.values()}
    return {"i": "int", "u": "int", "f": "float", "b": "bool"}.get("".join(kinds))
