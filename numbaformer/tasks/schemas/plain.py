"""Plain text, from files or from one column of a table."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from numbaformer.data import doubts, names
from numbaformer.data.columns import Column, columns_of
from numbaformer.data.lines import read_lines
from numbaformer.data.readers import is_table
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve, under_header
from numbaformer.data.roles import ONLY_TEXT, TEXT, Schema, Shape, never
from numbaformer.data.sources import Data, Reading, one_table, paths_of
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

LONGEST_IN_A_CORPUS = 1 << 27  # characters; a corpus such as text8 is all one line

# A column called `text` is often the others again, in a template.
_NAMED = Shape([TEXT._replace(called=("text",), suits=never)], [doubts.judges])
_SCHEMA = Schema([_NAMED, Shape([ONLY_TEXT], doubts.OF_TEXTS, takes_first=True)], "TEXT")


class IsConversationError(InputError):
    """The data holds answers to learn, and not running text."""


def stream_plain(data: Data, reading: Reading, report: LoadReport, answers: bool = True) -> Iterator[str]:
    """The lines of each file in turn, with the blank ones between them. A table gives a line for each row.

    Unless `answers` allows it, a table of prompts and their answers needs its column to be chosen.
    """
    paths = paths_of(data)
    for source in [data] if paths is None else paths:
        if paths is None or reading.columns or reading.delimiter or is_table(str(source)):
            lines = _cells(source, reading, report, answers)
        else:
            every = read_lines(str(source), reading.encoding, LONGEST_IN_A_CORPUS)
            lines = islice(every, bool(reading.header), None)
        blanks = []  # they count only if text follows them
        for line in lines:
            blanks.append(line)
            if line.strip():
                report.rows += len(blanks)
                yield from map(composed, blanks)
                blanks.clear()
    if not report.rows:
        raise InputError(f"there is no text in {' and '.join(paths or ['the data'])}")


def holds_pairs(data: Data, reading: Reading) -> bool:
    """Whether it is a table of two columns, or more than one is chosen, and so not plainly running text."""
    if reading.columns:
        return len(reading.chosen) > 1
    paths = paths_of(data)
    if paths and not (reading.delimiter or is_table(paths[0])):
        return False
    table = under_header(one_table(paths[0] if paths else data, reading), _SCHEMA, reading)
    columns = [column for column in columns_of(table) if column.filled]
    return len(columns) == 2 and not _has_own_column(columns, reading)


def _cells(source: Data, reading: Reading, report: LoadReport, answers: bool) -> Iterator[str]:
    table = under_header(one_table(source, reading), _SCHEMA, reading)
    columns = [column for column in columns_of(table) if column.filled]
    if not (reading.columns or _has_own_column(columns, reading)):
        _check_is_running_text(table.origin, columns, answers)
    for _, [text] in resolve(table, _SCHEMA, replace(reading, header=False), report).rows:
        yield text


def _has_own_column(columns: list[Column], reading: Reading) -> bool:
    remembered = reading.remembered["roles"].get("text", []) if reading.remembered else []
    return any(column.key in ("text", *remembered) for column in columns)


def _check_is_running_text(origin: str, columns: list[Column], answers: bool) -> None:
    advice = "Learning to answer is the task chat: use train chat"
    if any(column.holds_turns for column in columns):
        raise IsConversationError(f"{origin} holds conversations. {advice}")
    asked = [column.title for column in columns if column.is_called(f"{names.PROMPT}|input|user")]
    answered = [column.title for column in columns if column.is_called(f"{names.ANSWER}|chosen")]
    if asked and answered and not answers:
        raise IsConversationError(
            f"{origin} holds prompts and answers ({', '.join(asked + answered)}). {advice}. To learn them as "
            f"running text, give --columns {'+'.join(asked + answered)}"
        )
