"""An embedder's data: pairs that match, triplets, pairs with a score, or texts with labels."""

from collections.abc import Iterable, Iterator

from numbaformer.data import doubts, names
from numbaformer.data.columns import Column, columns_of
from numbaformer.data.labels import is_gap, label_key, one_label
from numbaformer.data.layouts import doccano, label_studio, prodigy
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import Resolved, resolve
from numbaformer.data.roles import FIRST, SECOND, TEXT, Role, Schema, Shape, as_texts, is_no_label, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table
from numbaformer.data.table import CellError, Table
from numbaformer.errors import InputError
from numbaformer.tasks.schemas.labelled import LABEL, Labelled, complete
from numbaformer.tasks.schemas.scored import QUESTION_AND_ANSWER, SCORE, resolve_scored, scored_rows
from numbaformer.text.unicode import composed

Matched = tuple[tuple[str, ...], float | str | None, int]
"""The texts, any score or label, and the line."""

_QUERY = Role("text", ("query|anchor", f"{names.PROMPT}|input", *FIRST.called[:2]))
_MATCH = Role(
    "match", ("pos(itives?)?( passages)?|chosen", f"{names.ANSWER}|{names.CONTEXT}", *SECOND.called), as_texts
)


def _find_labels(columns: list[Column]) -> list[Column]:
    """Labels recur, and are a word or a few."""
    found = []
    for column in columns:
        recur = 2 * len(column.values) <= len(column.filled)
        are_words = column.is_called(names.LABEL) or " " not in "".join(column.values)
        is_text = column.is_called("|".join([*TEXT.called, *_QUERY.called, *_MATCH.called]))
        if not is_text and (column.holds_numbers or column.could_be_labels or (recur and are_words)):
            found.append(column)
    return found


def _find_scores(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.holds_numbers and not column.is_called(doubts.VERDICT)]


def _find_named_scores(columns: list[Column]) -> list[Column]:
    """A question and its answer are whole without one."""
    return [column for column in _find_scores(columns) if column.is_called(SCORE.called[0])]


def _find_named_matches(columns: list[Column]) -> list[Column]:
    """Beside a question and its answer, a category is no label."""
    return [column for column in columns if column.is_called("|".join(_MATCH.called))]


_NEGATIVE_NAMES = r"(hard )?neg(atives?)?( passages| \d+)?|rejected"
_NEGATIVE = Role("negatives", (_NEGATIVE_NAMES,), as_texts, suits=is_no_label, takes_many=True)
_OF_PAIRS = doubts.labels_pairs, *doubts.OF_LABELS
_SCHEMA = Schema(
    [
        Shape((FIRST, SECOND, SCORE._replace(find=_find_scores)), doubts.OF_LABELS),
        Shape((*QUESTION_AND_ANSWER, SCORE._replace(find=_find_named_scores)), doubts.OF_LABELS),
        Shape((_QUERY, _MATCH._replace(find=_find_named_matches, suits=never)), _OF_PAIRS),
        Shape((TEXT, LABEL._replace(find=_find_labels, suits=never)), doubts.OF_LABELS),
        Shape((_QUERY, _MATCH), _OF_PAIRS),
        Shape((_QUERY, _MATCH, _NEGATIVE), _OF_PAIRS),
    ],
    "QUERY,MATCH or QUERY,MATCH,NEGATIVE or TEXT,TEXT,SCORE or TEXT,LABEL",
    (*label_studio.LAYOUTS, prodigy.LAYOUT, doccano.LABELS),
)


@each_table
def read_matched(data: Data, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    """A row with several matches or negatives gives several examples, one after another."""
    resolved = resolve(one_table(data, reading), _SCHEMA, reading, report)
    if "score" in resolved.binding.columns:
        first, *_, score = resolved.binding.used
        if first.is_called("premise") and score.is_called(names.LABEL) and not reading.columns:
            raise InputError(
                f"the column {score.title} of {resolved.table.origin} numbers the classes of entailment, "
                f"which are no similarities. If they are, give --columns {','.join(report.columns)}"
            )
        return scored_rows(resolved, report)
    if "label" in resolved.binding.columns:
        return with_one_label(_labelled(resolved, report), report)
    return _matching(resolved, report)


@each_table
def read_scored_or_matched(data: Data, reading: Reading, report: LoadReport) -> Iterator[Matched]:
    """A table with no scores may be of queries and their matches, from which a reranker learns."""
    table = one_table(data, reading)
    try:
        resolved = resolve_scored(table, reading, report)
        if resolved.binding.used[-1].holds_numbers or not resolved.binding.used[-1].holds_sentences:
            return scored_rows(resolved, report)
        error = InputError(f"the column {report.columns[-1]} of {table.origin} holds texts, and not scores")
    except InputError as found:
        error = found
    try:
        resolved = resolve(table, _SCHEMA, reading, report)
    except InputError:
        raise error from None
    matches = resolved.binding.columns.get("match")
    if not matches or not (reading.columns or _has_no_scores(resolved.table, matches)):
        raise error
    return _matching(resolved, report)


def _has_no_scores(table: Table, matches: list[Column]) -> bool:
    has_numbers = any(each.filled and each.holds_numbers and not each.is_note for each in columns_of(table))
    return not has_numbers and bool(matches[0].holds_sentences or _find_named_matches(matches))


def _labelled(resolved: Resolved, report: LoadReport) -> Iterator[Labelled]:
    for row, (text, cell) in resolved.rows:
        report.rows += 1
        yield (composed(text),), cell, row.number


def with_one_label(rows: Iterable[Labelled], report: LoadReport) -> Iterator[Matched]:
    for texts, cell, line in complete(rows, report):
        if (label := one_label(cell)) is None:
            raise InputError(f"{report.row(line)} has several labels, but an embedder takes one")
        if not label or is_gap(label):
            report.left_out[f"{cell!r} stands for no label"].append(line)
        else:
            yield texts, label_key(label), line


def _matching(resolved: Resolved, report: LoadReport) -> Iterator[Matched]:
    origin = resolved.table.origin
    for column in resolved.binding.columns.get("negatives", ()):
        if column.filled and (column.holds_flags or column.holds_numbers or column.could_be_labels):
            raise InputError(
                f"{origin} has pairs with labels, such as {column.texts[0]!r:.40}. Keep only the rows that "
                "match, and give --columns QUERY,MATCH"
            )
    for row, (query, matches, *columns) in resolved.rows:
        report.rows += 1
        negatives = [text for column in columns for texts in column for text in texts]
        if not (query and matches):
            blank = report.columns[1 if query else 0]
            raise CellError(f"no text in the column {blank}").at(row, origin)
        if set(matches) & set(negatives):
            raise CellError("the same text as its match and as its negative").at(row, origin)
        for i in range(max(len(matches), len(negatives))):
            texts = [query, matches[i % len(matches)]]
            if columns:  # a text is a candidate only once, so the match itself stands for no negative
                texts.append(negatives[i % len(negatives)] if negatives else texts[1])
            yield tuple(map(composed, texts)), None, row.number
