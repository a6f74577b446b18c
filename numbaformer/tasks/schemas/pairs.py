"""Sentence pairs, from two line-aligned files, tables or rows in memory."""

from collections.abc import Iterator
from itertools import zip_longest

from numbaformer.data import doubts
from numbaformer.data.layouts import alpaca, doccano, label_studio, preferences, prodigy, squad
from numbaformer.data.lines import read_lines
from numbaformer.data.readers import is_table
from numbaformer.data.readers.base import suffix
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.roles import SOURCE, TARGET, Schema, Shape, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

LAYOUTS = (
    *label_studio.LAYOUTS,
    prodigy.LAYOUT,
    doccano.ANSWERS,
    squad.ANSWERS,
    preferences.PAIRS,
    preferences.THUMBS,
    alpaca.INSTRUCTIONS,
)
"""Of any task that writes one text in answer to another."""

# Beside a `target`, a column called `source` is the text, and not where the row came from.
_NAMED = SOURCE._replace(called=("source",), suits=never), TARGET._replace(called=("target",), suits=never)
_SCHEMA = Schema(
    [Shape(_NAMED, doubts.OF_ANSWERS), Shape((SOURCE, TARGET), doubts.OF_ANSWERS, takes_first=True)],
    "SOURCE,TARGET",
    LAYOUTS,
)


def stream_pairs(data: Data, reading: Reading, report: LoadReport) -> Iterator[tuple[str, str, int]]:
    """Every pair that has text on either side, without the white space round it, and its line."""
    paths = paths_of(data)
    if paths is None or len(paths) == 1 or all(map(is_table, paths)):
        pairs = _tabulated(data, reading, report)
    elif len(paths) == 2:
        pairs = _aligned(paths, reading)
    else:
        raise InputError(f"give tables, or two line-aligned files and not {len(paths)} files")
    for source, target, line in pairs:
        if source or target:
            report.rows += 1
            yield composed(source), composed(target), line
    if not report.rows:
        raise InputError(f"there are no sentence pairs in {' and '.join(paths or ['the data'])}")


@each_table
def _tabulated(data: Data, reading: Reading, report: LoadReport) -> Iterator[tuple[str, str, int]]:
    for row, (source, target) in resolve(one_table(data, reading), _SCHEMA, reading, report).rows:
        yield source, target, row.number


def _aligned(paths: list[str], reading: Reading) -> Iterator[tuple[str, str, int]]:
    if reading.columns is not None:
        raise InputError("--columns applies to one table, not to two line-aligned files")
    if workbooks := [path for path in paths if suffix(path) == ".xlsx"]:
        raise InputError(f"{workbooks[0]} is a workbook: give it alone, with a column for each language")
    sides = (read_lines(path, reading.encoding) for path in paths)
    surplus, unmatched, number = [0, 0], False, 0
    for number, (source, target) in enumerate(zip_longest(*sides), 1):
        if source is None or target is None:
            surplus[source is None] += 1
            unmatched = unmatched or bool((source or target or "").strip())
        elif number > bool(reading.header):
            yield source.strip(), target.strip(), number
    if unmatched:
        raise InputError(
            f"{paths[0]} has {number - surplus[1]} lines but {paths[1]} has {number - surplus[0]}: "
            "each line of one must translate the same line of the other"
        )
