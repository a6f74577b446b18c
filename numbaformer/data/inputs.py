"""The texts that `predict` and `embed` are given: lines as they come, or a table's column."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.data.columns import choose, has_usual_header, is_text_name
from numbaformer.data.lines import open_file, stream_lines
from numbaformer.data.readers import delimited, is_table, read_table
from numbaformer.data.readers.base import suffix
from numbaformer.data.sources import Reading, records_of
from numbaformer.data.spool import in_blocks
from numbaformer.data.table import Row, Table, tabulate
from numbaformer.errors import InputError
from numbaformer.text.unicode import check_characters

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096


class Inputs(NamedTuple):
    names: list[str] | None  # of the columns
    rows: list[Row]
    texts: list[Any]  # for each row, a string or a pair of them


def read_inputs(file: Path | None, reading: Reading, counts: Sequence[int], whole: bool) -> Iterator[Inputs]:
    """A block at a time, unless they are wanted `whole`. A model takes one of `counts` texts from a row."""
    source: Any
    if file is None or str(file) == "-":
        if reading.columns is not None:
            raise InputError("--columns needs a FILE, not standard input")
        if sys.stdin.isatty():
            log.info("Type a text and press Enter. Ctrl-C stops.")
        source, name = nullcontext(sys.stdin.buffer), "the input"
    elif table := _as_table(file, reading, whole):
        yield from _column(table, reading, counts, whole)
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


def checked_texts(texts: Any, counts: Sequence[int] = (1,)) -> list[Any]:
    """A caller's texts as a list. A data frame gives one text or one pair for each of its rows."""
    if (records := records_of(texts)) is not None:
        return _of_records(records, counts)
    if isinstance(texts, str | bytes) or not hasattr(texts, "__iter__"):
        raise InputError(f"give a list of texts, such as [text], not a {type(texts).__name__}")
    found = texts.tolist() if hasattr(texts, "tolist") else list(texts)
    for index, text in enumerate(found):
        for part in text if 2 in counts and isinstance(text, tuple | list) else [text]:
            if not isinstance(part, str):
                pairs = " or a pair of them" * (2 in counts)
                raise InputError(f"texts[{index}] is {text!r:.40}, not a string{pairs}")
            check_characters(part, f"texts[{index}]" if len(found) > 1 else "the text")
    return list(found)


def _of_records(records: list[dict[Any, Any]], counts: Sequence[int]) -> list[Any]:
    """A blank row keeps its place."""
    table = tabulate("the data frame", enumerate(records))
    count = 2 if 2 in counts and sum(map(is_text_name, table.names or ())) == 2 else counts[0]
    texts: list[Any] = [""] * len(records)
    for row, cells in choose(table, count).rows if table.rows else ():
        texts[row.number] = cells[0] if count == 1 else tuple(cells)
    return texts


def _as_table(file: Path, reading: Reading, whole: bool) -> Table | None:
    """Delimited text with no header may as well be lines that have commas in them."""
    if reading.columns is None and not is_table(file):
        return None
    if (
        whole
        or reading.columns is not None
        or reading.header
        or suffix(file) not in delimited.FORMAT.suffixes
    ):
        return read_table(file, reading.encoding)
    if reading.header is None and file.is_file():
        try:
            table = read_table(file, reading.encoding)
            if any(has_usual_header(table.rows[i:]) for i in range(min(len(table.rows), 4))):
                return table
        except InputError:
            pass  # it is no table
    log.warning(f"Each whole line of {file} is one text. To read it as a table, give --columns.")
    return None


def _column(table: Table, reading: Reading, counts: Sequence[int], whole: bool) -> Iterator[Inputs]:
    asked = 0 if reading.columns is None else str(reading.columns).count(",") + 1
    choice = choose(table, asked if asked in counts else counts[0], reading.columns, reading.header)
    for block in in_blocks(choice.rows, sys.maxsize if whole else _ROWS_AT_ONCE):
        texts = [cells[0] if len(cells) == 1 else tuple(cells) for _, cells in block]
        yield Inputs(choice.names, [row for row, _ in block], texts)
