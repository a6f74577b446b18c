"""Texts with a number, such as a rating or the similarity of a pair."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, pairwise

from numbaformer.data.columns import (
    ANSWERS,
    LABEL_NAMES,
    PROMPTS,
    choose,
    has_usual_header,
    in_reading_order,
    is_serial,
    is_text_name,
)
from numbaformer.data.labels import SCORE_NAMES
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.survey import Survey, column, could_be_labels, listed, survey
from numbaformer.data.table import Row, Table
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+－−]?(\d+([.,．]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_AS_PYTHON = str.maketrans("－−,．", "--..")  # it reads full-width digits itself
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_PAIRED = PROMPTS | ANSWERS | {"passage", "document"}
_TOTALS = {"total", "grand total", "sum", "average", "mean", "合计", "总计", "平均"}
_END = Row(0, []), [""]
_LARGEST = 1e30

Scored = tuple[tuple[str, ...], float, int]
"""One text or a pair, the number, and the line."""


def read_scored(table: Table, reading: Reading, report: LoadReport) -> Iterator[Scored]:
    """Every row that has a text and a score."""
    columns, header = reading.columns, reading.header
    if columns is None:
        columns, header = _find_columns(table, header)
    if len(items := listed(columns)) not in (2, 3):
        raise InputError(f"--columns needs a text and a score, or two texts and a score, not {columns}")
    if header is None and table.names is None and all(map(str.isdecimal, items)):
        header = _has_header(table, int(items[-1]) - 1)
    choice = choose(table, len(items), items, header)
    report.columns, kept = choice.used, 0
    has_decimal_commas = any(_is_decimal_comma(cell) for row in table.rows[:1000] for cell in row.cells)
    for (row, (*texts, cell)), following in pairwise(chain(choice.rows, [_END])):
        report.rows += 1
        place = f"row {row.number} of {table.origin}"
        if not cell or not any(texts):
            report.left_out[f"there is no {'text' if cell else 'score'}"].append(row.number)
        elif following is _END and "".join(texts).casefold().rstrip(":：") in _TOTALS:
            report.left_out["it is a spreadsheet's total"].append(row.number)
        elif not all(texts):
            raise InputError(f"{place} has only one text of its pair")
        else:
            kept += 1
            yield tuple(map(composed, texts)), _number(cell, place, has_decimal_commas), row.number
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text and a score")


def numeric_columns(found: Survey) -> list[int]:
    """Those that mostly hold numbers, other than the rows' own."""

    def counts_rows(i: int) -> bool:
        cells = found.cells[i]
        if not all(map(str.isdecimal, cells)) or len(set(cells)) < max(len(cells), 12):
            return False
        return max(map(float, cells)) - min(map(float, cells)) < len(cells)

    return [
        i
        for i, cells in found.cells.items()
        if 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(cells)
        and (_names_a_score(found.top[i]) or not (is_serial(found.top[i]) or counts_rows(i)))
    ]


def _names_a_score(name: str) -> bool:
    return len(name) < 40 and (bool(SCORE_NAMES.search(name)) or name.casefold() in LABEL_NAMES)


def _is_decimal_comma(cell: str) -> bool:
    return "," in cell and bool(_NUMBER.fullmatch(cell.strip())) and not _THOUSANDS.fullmatch(cell.strip())


def _number(cell: str, place: str, has_decimal_commas: bool) -> float:
    if _THOUSANDS.fullmatch(cell) and not has_decimal_commas:
        raise InputError(f"{place} has the score {cell}, whose comma may mark thousands or decimals")
    if not _NUMBER.fullmatch(cell) or abs(number := float(cell.translate(_AS_PYTHON))) > _LARGEST:
        raise InputError(f"{place} has the score {cell!r:.60}, which is not a number within ±{_LARGEST:g}")
    return number


def _has_header(table: Table, score: int) -> bool:
    first = column(table._replace(rows=table.rows[:1]), score)[0]
    if not first or _NUMBER.fullmatch(first):
        return False
    if not has_usual_header(table.rows):
        log.info(f"Took row {table.rows[0].number} of {table.origin} as its header; --no-header keeps it.")
    return True


def _find_columns(table: Table, header: bool | None) -> tuple[list[int], bool | None]:
    """The texts' columns and then the score's, counted from 1, and whether there is a header."""
    top, cells = found = survey(table, header, "a text and a score")
    numeric = numeric_columns(found)
    named = [i for i in cells if header is not False and _names_a_score(top[i])]
    scores = [i for i in named if i in numeric] or numeric or named
    if header is None and table.names is None and len(scores) == 1:
        header = _has_header(table, scores[0])
    names = top if header is not False or table.names else [""] * len(top)
    others = [i for i in cells if i not in scores + numeric and not _NUMBER.fullmatch(cells[i][0])]
    others = [i for i in others if not (names[i] and is_serial(names[i]))]
    texts = [i for i in others if is_text_name(names[i]) or names[i].casefold() in _PAIRED]
    rivals = [i for i in others if i not in texts and could_be_labels(cells[i])]
    is_in_doubt = not texts and bool(rivals) and len(others) > 1  # a query that recurs, or a category?
    if len(others) == 2 or not texts:
        texts = [i for i in others if i not in rivals] or others
    if len(scores) != 1 or not 1 <= len(texts) <= 2 or is_in_doubt:
        offered = ", ".join(names[i] or str(i + 1) for i in cells)
        raise InputError(
            f"it is not clear which columns of {table.origin} ({offered:.200}) hold the text and the score: "
            "give --columns TEXT,SCORE or --columns TEXT,TEXT,SCORE"
        )
    return [i + 1 for i in (*in_reading_order(texts, names), *scores)], header
