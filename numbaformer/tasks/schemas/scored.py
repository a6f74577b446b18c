"""Texts with a number, such as a rating or the similarity of a pair."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise

from numbaformer.data import doubts, names
from numbaformer.data.columns import Column
from numbaformer.data.layouts import label_studio, prodigy
from numbaformer.data.numbers import Notation
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved, resolve
from numbaformer.data.roles import FIRST, SECOND, TEXT, Role, Schema, Shape, never
from numbaformer.data.sources import Reading
from numbaformer.data.table import CellError, Table, cell_text
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

_TOTALS = {"total", "grand total", "sum", "average", "mean", "合计", "总计", "平均"}

Scored = tuple[tuple[str, ...], float, int]
"""One text or a pair, the number, and the line."""


def _find_numbers(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.holds_numbers]


SCORE = Role("score", (f"{names.SCORE}|{names.LABEL}",), find=_find_numbers, suits=never)
QUESTION_AND_ANSWER = (
    FIRST._replace(called=(names.PROMPT,), suits=never),
    SECOND._replace(called=(names.ANSWER,), suits=never),
)
_SCHEMA = Schema(
    [Shape((*texts, SCORE), doubts.OF_LABELS) for texts in ([TEXT], [FIRST, SECOND], QUESTION_AND_ANSWER)],
    "TEXT,SCORE or TEXT,TEXT,SCORE",
    (*label_studio.LAYOUTS, prodigy.LAYOUT),
)


def resolve_scored(table: Table, reading: Reading, report: LoadReport) -> Resolved:
    return resolve(table, _SCHEMA, reading, report)


def scored_rows(
    resolved: Resolved, report: LoadReport, as_input: Callable[[str], str] = composed
) -> Iterator[Scored]:
    """Every row that has a text and a score."""
    notation, kept = Notation(map(cell_text, resolved.binding.columns["score"][0].filled)), 0
    for current, following in pairwise(chain(resolved.rows, [None])):
        assert current is not None
        row, (*texts, cell) = current
        report.rows += 1
        if not cell or not any(texts):
            report.left_out[f"there is no {'text' if cell else 'score'}"].append(row.number)
        elif following is None and "".join(texts).casefold().rstrip(":：") in _TOTALS:
            report.left_out["it is a spreadsheet's total"].append(row.number)
        else:
            try:
                if not all(texts):
                    raise CellError("only one text of its pair")
                score = notation.read(cell)
            except CellError as error:
                raise error.at(row, resolved.table.origin) from None
            kept += 1
            yield tuple(map(as_input, texts)), score, row.number
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text and a score")
