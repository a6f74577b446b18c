"""Texts with labels: finding a table's columns and its header."""

import logging
import re
from collections.abc import Iterator, Sequence
from random import Random

from numbaformer.data.columns import (
    LABEL_NAMES,
    choose,
    has_usual_header,
    in_reading_order,
    is_serial,
    is_text_name,
    without_titles,
)
from numbaformer.data.labels import is_whole, label_key, one_label, several_labels
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading, one_table
from numbaformer.data.table import Table
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

log = logging.getLogger(__name__)

_SAMPLE = 5000  # rows, from all over the table's head, by which its columns are told apart

Labelled = tuple[tuple[str, ...], str, int]
"""One text or a pair, the label as it is spelled, and the line."""


def read_labelled(
    data: Data, reading: Reading, report: LoadReport, known: Sequence[str] = ()
) -> Iterator[Labelled]:
    """Every row of a table. The `known` labels, if there are any yet, help to find their column."""
    table, keys = one_table(data, reading), set(map(label_key, known))
    if not table.rows:
        raise InputError(f"{table.origin} has no rows of data")
    if table.names is None:
        table = table._replace(rows=without_titles(table, reading.header))
    columns, header = reading.columns, reading.header
    if columns is None:
        columns, header = _find_columns(table, header, keys)
    items = [str(item).strip() for item in (columns.split(",") if isinstance(columns, str) else columns)]
    if len(items) not in (2, 3):
        raise InputError(f"--columns needs a text and a label, or two texts and a label, not {columns}")
    if header is None and table.names is None and all(re.fullmatch(r"[\d+ ]+", item) for item in items):
        header = _has_header(table, int(items[-1].split("+")[0]) - 1, keys)
    choice = choose(table, len(items), items, header)
    report.columns = choice.used
    for row, (*texts, cell) in choice.rows:
        if (label := one_label(cell)) is None:
            raise several_labels(f"row {row.number} of {table.origin} has the labels {cell:.80}")
        report.rows += 1
        yield tuple(map(composed, texts)), composed(label), row.number


def _are_short(cells: list[str]) -> bool:
    joined = "".join(cells)
    return len(joined) < 16 * len(cells) and joined.count(" ") < 1.5 * len(cells)


def _column(table: Table, index: int) -> list[str]:
    return [label_key(row.cells[index]) if 0 <= index < len(row.cells) else "" for row in table.rows]


def _has_header(table: Table, label: int, known: set[str]) -> bool:
    """Row 1 is a header if its names are usual, or if its label, unlike the others, never recurs."""
    first, *others = _column(table, label)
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
    top = [name.strip() for name in table.names or table.rows[0].cells]
    skipped = int(table.names is None and header is not False and len(table.rows) > 1)
    body = table.rows[skipped:]
    sample = table._replace(rows=Random(0).sample(body, _SAMPLE) if len(body) > _SAMPLE else body)
    cells = {i: [cell for cell in _column(sample, i) if cell] for i in range(len(top))}
    filled = [i for i in cells if cells[i]]
    if len(filled) < 2:
        raise InputError(
            f"{table.origin} has one column. Give a table with a text and a label in each row, "
            "between commas, semicolons or tabs"
        )
    numeric = {i for i in filled if all(re.fullmatch(r"[-+]?[\d.,:/ e-]*\d", cell) for cell in cells[i])}
    named = [i for i in filled if header is not False and top[i].casefold() in LABEL_NAMES]
    preferred = [i for i in named if top[i].casefold().startswith("label")]
    familiar = [i for i in filled if 2 * sum(cell in known for cell in cells[i]) > len(cells[i])]

    def variety(i: int) -> tuple[int, bool, int]:
        """A label's column has few different cells, and is short, and comes last. It must vary, though."""
        distinct = len(set(cells[i]))
        return distinct if distinct > 1 or i in familiar else len(cells[i]), not _are_short(cells[i]), -i

    has_names = bool(table.names) or (header is not False and has_usual_header(table.rows))
    unnamed = [i for i in filled if not (has_names and (is_text_name(top[i]) or is_serial(top[i])))]
    label = min(preferred or named or familiar or unnamed or filled, key=variety)
    if header is None and table.names is None:
        header = _has_header(table, label, known)
    names = top if header or table.names else [""] * len(top)
    others = [
        i
        for i in filled
        if i != label and not (any(names) and is_serial(names[i]) and (names[i] or i in numeric))
    ]
    texts = [i for i in others if is_text_name(names[i])] or [i for i in others if i not in numeric] or others
    # A second column of few, short values could as well be the label.
    rivals = [i for i in others if len(set(cells[i])) <= min(50, len(cells[i]) // 3) and _are_short(cells[i])]
    rivals = [i for i in rivals if len(others) > 1 and not is_text_name(names[i])]
    if not 1 <= len(texts) <= 2 or set(rivals) & set(texts) or (rivals and not (named or familiar)):
        offered = ", ".join(names[i] or str(i + 1) for i in filled)
        if sum(set(cells[i]) <= {"0", "1"} for i in filled) > 1:
            raise several_labels(
                f"{table.origin} has several columns of 0 and 1 ({offered:.200})",
                "To learn one of them, give --columns TEXT,LABEL",
            )
        raise InputError(
            f"it is not clear which columns of {table.origin} ({offered:.200}) hold the text and the label: "
            "give --columns TEXT,LABEL or --columns TEXT,TEXT,LABEL"
        )
    texts = in_reading_order(texts, names)
    if len(filled) > 2:
        described = [names[i] or str(i + 1) for i in (*texts, label)]
        log.info(
            f"Using column(s) {' and '.join(described[:-1])} of {table.origin} as the text and "
            f"{described[-1]} as the label; --columns chooses others."
        )
    return [i + 1 for i in (*texts, label)], header
