"""An embedder's data: pairs that match, triplets, pairs with a score, or texts with labels."""

from collections.abc import Iterator
from dataclasses import replace

from numbaformer.data.columns import (
    ANSWERS,
    LABEL_NAMES,
    PROMPTS,
    choose,
    in_reading_order,
    is_serial,
    is_text_name,
)
from numbaformer.data.labelled import complete, read_labelled
from numbaformer.data.labels import is_gap, label_key, one_label
from numbaformer.data.report import LoadReport
from numbaformer.data.scored import numeric_columns, read_scored
from numbaformer.data.sources import Data, Reading
from numbaformer.data.survey import Survey, could_be_labels, listed, open_table, survey
from numbaformer.data.table import Row, Table
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

_ROLES = PROMPTS | {"anchor"}, ANSWERS | {"positive", "pos", "passage", "document"}, {"negative", "neg"}
_KINDS = "pairs that match, triplets, pairs with a score, or texts with labels"

Matched = tuple[tuple[str, ...], float | str | None, int]
"""The texts, any score or label, and the line."""


def read_matched(data: Data, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    table = open_table(data, reading)
    if reading.header is None and table.names is None and _names_roles(table.rows[0].cells):
        reading = replace(reading, header=True)
    found = _survey(table, reading)
    numeric = numeric_columns(found)
    texts = [
        i for i in found.cells if i not in numeric and not (reading.columns is None and _is_id(found, i))
    ]
    labels = [i for i in texts[1:] + texts[:1] if _holds_labels(found, i)]
    texts = [i for i in texts if i not in labels] or [labels.pop()] if texts else []
    if len(texts) > 1 and numeric:
        return _scored_pairs(table, reading, report)
    if len(texts) == 1 and labels + numeric:
        return _labelled(table, reading, report)
    if labels:
        raise InputError(
            f"{table.origin} has pairs with labels, such as {found.cells[labels[0]][0]!r:.40}, but an "
            f"embedder learns from {_KINDS}. Keep only the rows that match, with --columns TEXT,TEXT"
        )
    if len(texts) not in (2, 3):
        raise InputError(
            f"it is not clear which columns of {table.origin} to read: give --columns, as {_KINDS}"
        )
    columns = reading.columns or [i + 1 for i in _in_order(texts, found.top)]
    return _matching(table, replace(reading, columns=columns), report)


def _survey(table: Table, reading: Reading) -> Survey:
    """Of the chosen columns, if the user has chosen."""
    if reading.columns is not None:
        items = listed(reading.columns)
        choice = choose(table._replace(rest=()), len(items), items, reading.header)
        table = Table(table.origin, [Row(row.number, cells) for row, cells in choice.rows], choice.used)
    return survey(table, reading.header, "two texts, or a text and a label,")


def _names_roles(cells: list[str]) -> bool:
    return sum(any(cell.strip().casefold() in role for role in _ROLES) for cell in cells) > 1


def _is_id(found: Survey, i: int) -> bool:
    name, cells = found.top[i], found.cells[i]
    return (bool(name) and len(name) < 20 and is_serial(name)) or all(map(str.isdecimal, cells))


def _holds_labels(found: Survey, i: int) -> bool:
    """Labels recur, and are a word or a few."""
    name, cells = found.top[i].casefold(), found.cells[i]
    if is_text_name(name) or any(name in role for role in _ROLES):
        return False
    recur = 2 * len(set(cells)) <= len(cells)
    return could_be_labels(cells) or (recur and (name in LABEL_NAMES or " " not in "".join(cells)))


def _in_order(texts: list[int], top: list[str]) -> list[int]:
    """By their names, if these say which is the query, the match and the negative."""
    named = [[i for i in texts if top[i].casefold() in role] for role in _ROLES[: len(texts)]]
    if all(len(each) == 1 for each in named):
        return [each[0] for each in named]
    return in_reading_order(texts, [name * is_text_name(name) for name in top])


def _scored_pairs(table: Table, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    for row in read_scored(table, reading, report):
        if len(row[0]) != 2:
            raise InputError(f"a score needs two texts: give {table.origin} --columns TEXT,TEXT,SCORE")
        yield row


def _labelled(table: Table, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    for texts, cell, line in complete(read_labelled(table, reading, report), report):
        if (label := one_label(cell)) is None:
            raise InputError(f"row {line} of {table.origin} has several labels, but an embedder takes one")
        if not label or is_gap(label):
            report.left_out[f"{cell!r} stands for no label"].append(line)
        else:
            yield (" ".join(texts),), label_key(label), line


def _matching(table: Table, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    items = listed(reading.columns or ())
    choice = choose(table, len(items), items, reading.header)
    report.columns = choice.used
    for row, texts in choice.rows:
        report.rows += 1
        place = f"row {row.number} of {table.origin}"
        if not all(texts):
            raise InputError(f"{place} has no text in the column {choice.used[texts.index('')]}")
        if texts[2:] == texts[1:2]:
            raise InputError(f"{place} has the same text as its match and as its negative")
        yield tuple(map(composed, texts)), None, row.number
