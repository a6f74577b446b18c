"""The texts that `predict` and `embed` are given: lines as they come, or a table's column."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import names
from numbaformer.data.headers import TITLE_ROWS, has_expected_header, has_usual_header
from numbaformer.data.layouts import alpaca
from numbaformer.data.lines import open_file, stream_lines
from numbaformer.data.readers import delimited, is_table
from numbaformer.data.readers.base import suffix
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import expected_names, resolve
from numbaformer.data.roles import FIRST, ONLY_TEXT, SECOND, SOURCE, Schema, Shape, never
from numbaformer.data.sources import Reading, Remembered, records_of
from numbaformer.data.spool import in_blocks
from numbaformer.data.table import Row, Table, tabulate
from numbaformer.errors import InputError
from numbaformer.text.unicode import check_characters

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096

_TEXT, _PAIR = Shape([ONLY_TEXT], takes_first=True), Shape([FIRST, SECOND], takes_first=True)
_NAMED_PAIR = Shape([FIRST._replace(suits=never), SECOND._replace(suits=never)])
TEXTS = {
    (1,): Schema([_TEXT], "TEXT"),
    (2,): Schema([_PAIR], "TEXT,TEXT"),
    (1, 2): Schema([_TEXT, _NAMED_PAIR], "TEXT or TEXT,TEXT"),
}
"""An encoder's inputs, by how many texts it may take at once."""
SOURCES = Schema([Shape([SOURCE], takes_first=True)], "TEXT", [alpaca.INSTRUCTIONS])
"""The inputs of a model that writes in answer to a text."""


class Inputs(NamedTuple):
    names: list[str] | None  # of the columns
    rows: list[Row]
    texts: list[Any]  # for each row, a string or a pair of them


def read_inputs(file: Path | None, schema: Schema, reading: Reading, whole: bool) -> Iterator[Inputs]:
    """A block at a time, unless they are wanted `whole`."""
    source: Any
    if file is None or str(file) == "-":
        if reading.columns is not None:
            raise InputError("--columns needs a FILE, not standard input")
        if sys.stdin.isatty():
            log.info("Type a text and press Enter. Ctrl-C stops.")
        source, name = nullcontext(sys.stdin.buffer), "the input"
    elif table := _as_table(file, schema, reading, whole):
        yield from _from_table(table, schema, reading, whole)
        return
    else:
        source, name = open_file(file), str(file)
    with source as opened:
        blocks, done = stream_lines(opened, name, reading.encoding), 0
        for lines in [list(chain.from_iterable(blocks))] if whole else blocks:
            rows = [Row(n, [line]) for n, line in enumerate(lines, done + 1) if n > bool(reading.header)]
            done += len(lines)
            if rows or whole:
                yield Inputs(["input"], rows, [row.cells[0] for row in rows])


def checked_texts(
    texts: Any,
    counts: tuple[int, ...] = (1,),
    schema: Schema | None = None,
    remembered: Remembered | None = None,
) -> list[Any]:
    """A caller's texts as a list. A data frame gives one text or one pair for each of its rows."""
    if (records := records_of(texts)) is not None:
        return _of_records(records, schema or TEXTS[counts], remembered)
    if isinstance(texts, str | bytes) or not hasattr(texts, "__iter__"):
        raise InputError(f"give a list of texts, such as [text], not a {type(texts).__name__}")
    found = texts.tolist() if hasattr(texts, "tolist") else list(texts)
    for index, text in enumerate(found):
        for part in text if 2 in counts and isinstance(text, tuple | list) else [text]:
            if not isinstance(part, str):
                pairs = " or a pair of them" if 2 in counts else ""
                raise InputError(f"texts[{index}] is {text!r:.40}, not a string{pairs}")
            check_characters(part, f"texts[{index}]" if len(found) > 1 else "the text")
    return list(found)


def stored_vectors(given: Any) -> NDArray[np.float32] | None:
    """`[rows, features]`, from an array, or a list or a column of vectors. None if these are no vectors."""
    if hasattr(given, "columns") or not hasattr(given, "__len__") or isinstance(given, str | bytes | Mapping):
        return None
    rows = given.to_pylist() if hasattr(given, "to_pylist") else given  # Arrow
    if getattr(rows, "ndim", 0) != 2:
        rows = list(rows)
        if not (rows and isinstance(rows[0], list | tuple | np.ndarray) and len(rows[0])):
            return None
    if len(rows) and any(isinstance(each, str) for each in rows[0][:1]):
        return None
    try:
        vectors = np.asarray(rows, np.float32)
    except (TypeError, ValueError):
        raise InputError("stored embeddings must all be lists of numbers, and of one length") from None
    if vectors.ndim != 2:
        raise InputError("stored embeddings must be one vector for each document")
    if len(damaged := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise InputError(f"stored embedding {damaged[0]} holds what is not a finite number")
    return vectors


def _of_records(records: list[dict[Any, Any]], schema: Schema, remembered: Remembered | None) -> list[Any]:
    """A blank row keeps its place."""
    table, texts = tabulate("the data frame", enumerate(records)), list[Any]([""] * len(records))
    if table.rows:
        for row, values in resolve(table, schema, Reading(remembered=remembered), LoadReport()).rows:
            if texts[row.number]:
                raise InputError("a row of the data frame holds several examples: give each its own row")
            texts[row.number] = _text_or_pair(values)
    return texts


def _as_table(file: Path, schema: Schema, reading: Reading, whole: bool) -> Table | None:
    """Delimited text with no header may as well be lines that have commas in them."""
    is_chosen = reading.columns or reading.delimiter
    if not is_chosen and not is_table(file):
        return None
    if is_chosen or whole or reading.header or suffix(file) not in delimited.FORMAT.suffixes:
        return reading.table(file)
    is_expected = expected_names(schema, reading)

    def is_name(cell: str) -> bool:
        return is_expected(cell) or names.matches(names.LABEL, cell)

    if reading.header is None and file.is_file():
        with suppress(InputError):  # then it is no table
            table = reading.table(file)
            starts = [table.rows[i:] for i in range(min(len(table.rows), TITLE_ROWS))]
            if any(has_usual_header(rows) or has_expected_header(rows, is_name) for rows in starts):
                return table
    log.warning(f"Each whole line of {file} is one text. To read it as a table, give --columns.")
    return None


def _from_table(table: Table, schema: Schema, reading: Reading, whole: bool) -> Iterator[Inputs]:
    report = LoadReport()
    resolved = resolve(table, schema, reading, report)
    if report.unused and not reading.columns:
        log.info(
            f"Reading the column(s) {', '.join(report.columns)} of {table.origin}; --columns chooses others."
        )
    # A layout may make many examples of a row, as of one of SQuAD's articles. Then each is a row itself.
    is_unpacked = all(column.index is None for column in resolved.binding.used)
    for block in in_blocks(resolved.rows, sys.maxsize if whole else _ROWS_AT_ONCE):
        texts = [_text_or_pair(values) for _, values in block]
        if is_unpacked:
            yield Inputs(report.columns, [Row(row.number, values) for row, values in block], texts)
        else:
            yield Inputs(resolved.table.names, [row for row, _ in block], texts)


def _text_or_pair(values: list[str]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
