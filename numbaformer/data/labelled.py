"""Texts with labels: finding a table's columns and its header."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from numbaformer.data.columns import (
    LABEL_NAMES,
    choose,
    has_usual_header,
    in_reading_order,
    is_serial,
    is_text_name,
)
from numbaformer.data.labels import is_whole, label_key
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.survey import are_short, column, could_be_labels, listed, survey
from numbaformer.data.table import Row, Table
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

log = logging.getLogger(__name__)

_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}

Labelled = tuple[tuple[str, ...], str, int]
"""One text or a pair, the label's cell, and the line."""


def read_labelled(
    table: Table, reading: Reading, report: LoadReport, known: Sequence[str] = ()
) -> Iterator[Labelled]:
    """Every row. The `known` labels, if there are any yet, help to find their column.

    Several columns of 0 and 1 become one cell, which lists the names of those that are 1.
    """
    columns, header, keys = reading.columns, reading.header, set(map(label_key, known))
    if columns is None:
        columns, header = _find_columns(table, header, keys)
    items = listed(columns)
    if header is None and table.names is None and all(re.fullmatch(r"[\d+ ]+", item) for item in items):
        header = _has_header(table, int(items[-1].split("+")[0]) - 1, keys)
    head = [cells for _, cells in choose(table._replace(rest=()), len(items), items, header).rows]
    texts = next((n for n in (1, 2) if n < len(items) and _are_flags([row[n] for row in head])), len(items))
    report.has_flags = len(items) - texts > 1
    if not report.has_flags and len(items) not in (2, 3):
        raise InputError(
            f"--columns needs one text or two, and then a label or several columns of 0 and 1, not {columns}"
        )
    choice, texts = choose(table, len(items), items, header), texts if report.has_flags else len(items) - 1
    report.columns = choice.used
    for row, cells in choice.rows:
        label = _flagged(table, row, choice.used[texts:], cells[texts:]) if report.has_flags else cells[-1]
        report.rows += 1
        yield tuple(map(composed, cells[:texts])), composed(label), row.number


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


def _are_flags(cells: list[str]) -> bool:
    """A stray cell does not change that, and gets its own message."""
    keys = [key for key in map(label_key, cells) if key]
    return sum(key in _FLAGS for key in keys) > 0.9 * len(keys)


def _flagged(table: Table, row: Row, names: list[str], cells: list[str]) -> str:
    for name, cell in zip(names, cells, strict=True):
        if label_key(cell) not in _FLAGS:
            raise InputError(
                f"row {row.number} of {table.origin} has {cell!r:.40} in the column {name}, not 0 or 1"
            )
    flagged = [name for name, cell in zip(names, cells, strict=True) if _FLAGS[label_key(cell)]]
    return json.dumps(flagged, ensure_ascii=False)


def _has_header(table: Table, label: int, known: set[str]) -> bool:
    """Row 1 is a header if its names are usual, or if its label, unlike the others, never recurs."""
    first, *others = column(table, label)
    if first in known or is_whole(first):
        return False
    if has_usual_header(table.rows) or (first in LABEL_NAMES and first not in others):
        return True
    recur = len(others) >= 2 * len(set(others)) > 0 or (bool(others) and set(others) <= known)
    if lone := (bool(first) and first not in others and recur):
        log.info(f"Took row {table.rows[0].number} of {table.origin} as its header; --no-header keeps it.")
    return lone


def _find_columns(table: Table, header: bool | None, known: set[str]) -> tuple[list[int], bool | None]:
    """The texts' columns and then the label's, counted from 1, and whether there is a header."""
    top, cells = survey(table, header, "a text and a label")
    filled = list(cells)
    numeric = {i for i in filled if all(re.fullmatch(r"[-+]?[\d.,:/ e-]*\d", cell) for cell in cells[i])}
    named = [i for i in filled if header is not False and top[i].casefold() in LABEL_NAMES]
    preferred = [i for i in named if top[i].casefold().startswith("label")]
    familiar = [i for i in filled if 2 * sum(cell in known for cell in cells[i]) > len(cells[i])]

    def variety(i: int) -> tuple[int, bool, int]:
        """A label's column has few different cells, and is short, and comes last. It must vary, though."""
        distinct = len(set(cells[i]))
        return distinct if distinct > 1 or i in familiar else len(cells[i]), not are_short(cells[i]), -i

    has_names = bool(table.names) or (header is not False and has_usual_header(table.rows))
    unnamed = [i for i in filled if not (has_names and (is_text_name(top[i]) or is_serial(top[i])))]
    lists = [i for i in filled if all(cell[0] + cell[-1] == "[]" for cell in cells[i])]
    label = min(preferred or named or familiar or lists or unnamed or filled, key=variety)
    flags = [i for i in filled if _are_flags(cells[i]) and not is_serial(top[i])]
    flags = flags if len(flags) > 1 and label in flags and not named else [label]
    if header is None and table.names is None:
        header = not _are_flags([top[label]]) if flags[1:] else _has_header(table, label, known)
    names = top if header or table.names else [""] * len(top)
    others = [
        i
        for i in filled
        if i not in flags and not (any(names) and is_serial(names[i]) and (names[i] or i in numeric))
    ]
    texts = [i for i in others if is_text_name(names[i])] or [i for i in others if i not in numeric] or others
    # A second column of few, short values could as well be the label.
    rivals = [i for i in others if could_be_labels(cells[i])]
    rivals = [i for i in rivals if len(others) > 1 and not is_text_name(names[i])]
    if (
        not 1 <= len(texts) <= 2
        or set(rivals) & set(texts)
        or (rivals and not (named or familiar or lists or flags[1:]))
    ):
        offered = ", ".join(names[i] or str(i + 1) for i in filled)
        raise InputError(
            f"it is not clear which columns of {table.origin} ({offered:.200}) hold the text and the label: "
            "give --columns TEXT,LABEL or --columns TEXT,TEXT,LABEL"
        )
    texts = in_reading_order(texts, names)
    if len(filled) > 2:
        described = [names[i] or str(i + 1) for i in (*texts, *flags)]
        log.info(
            f"Using column(s) {' and '.join(described[: len(texts)])} of {table.origin} as the text and "
            f"{', '.join(described[len(texts) :]):.200} as the label; --columns chooses others."
        )
    return [i + 1 for i in (*texts, *flags)], header
