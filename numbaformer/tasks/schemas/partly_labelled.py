"""Texts of which some have one of the labels that the user has named, or none does."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from numbaformer.data import doubts, names
from numbaformer.data.columns import Column
from numbaformer.data.labels import is_gap, label_key, one_label
from numbaformer.data.lines import read_lines
from numbaformer.data.readers import is_table
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.roles import ONLY_TEXT, Schema, Shape, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.tasks.schemas.labelled import LABEL, Labelled
from numbaformer.text.unicode import composed

_OPENING = 100  # lines, in which a tab shows that a file is a table


@each_table
def read_partly_labelled(
    data: Data, reading: Reading, report: LoadReport, known: Sequence[str]
) -> Iterator[Labelled]:
    """Every row. One with no label has an empty cell."""
    if (path := _plain_text(data, reading)) is not None:
        for number, line in enumerate(read_lines(path, reading.encoding), 1):
            if line.strip() and number > bool(reading.header):
                report.rows += 1
                yield (composed(line.strip()),), "", number
        return
    keys = set(map(label_key, known))
    for row, (text, *label) in resolve(one_table(data, reading), _schema(keys), reading, report, keys).rows:
        report.rows += 1
        yield (composed(text),), composed("".join(label)), row.number


def _plain_text(data: Data, reading: Reading) -> str | None:
    """The file's path, if each of its lines is a text."""
    paths = paths_of(data)
    if paths is None or reading.columns or reading.delimiter or is_table(paths[0]):
        return None
    opening = islice(read_lines(paths[0], reading.encoding), _OPENING)
    return None if any("\t" in line for line in opening) else paths[0]


def _schema(known: set[str]) -> Schema:
    label = LABEL._replace(find=partial(_find_label, known), suits=never)
    concerns = (*doubts.OF_TEXTS, _holds_other_labels)
    shapes = [Shape([ONLY_TEXT, label], concerns), Shape([ONLY_TEXT], concerns, takes_first=True)]
    return Schema(shapes, "TEXT or TEXT,LABEL")


def _find_label(known: set[str], columns: list[Column]) -> list[Column]:
    """Most of its labels are among the `known`."""
    found = []
    for column in columns:
        keys = [label_key(one_label(cell) or cell) for cell in column.texts if not is_gap(cell)]
        if 2 * sum(key in known for key in keys) > len(keys):
            found.append(column)
    return found


def _holds_other_labels(column: Column) -> str | None:
    has_labels = column.is_called(names.LABEL) and not all(map(is_gap, column.texts))
    return "holds other labels than those of --labels" if has_labels else None
