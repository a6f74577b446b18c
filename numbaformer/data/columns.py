"""Finding a table's header, and the columns that a task needs."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from numbaformer.data.sources import ColumnChoice
from numbaformer.data.table import Row, Table
from numbaformer.errors import InputError
from numbaformer.text.unicode import composed

log = logging.getLogger(__name__)

_SOURCES = {"source", "src", "text", "sentence", "input", "original", "原文"}
_TARGETS = {"target", "tgt", "trg", "output", "translation", "reference", "译文"}
_SERIALS = {"", "#", "id", "idx", "index", "no.", "unnamed: 0", "序号"}
_LANGUAGE_NAMES = """
    arabic ar ara  bengali bn  bulgarian bg  cantonese yue  catalan ca  croatian hr  czech cs ces
    chinese mandarin zh zho cmn cn chn hans hant tw  danish da  dutch nl nld  english en eng us gb
    estonian et  finnish fi  french fr fra fre français  german de deu ger deutsch englisch  greek el
    hebrew he  hindi hi hin  hungarian hu  indonesian  irish ga  italian it ita  japanese ja jp jpn
    korean ko kor  latin la  latvian lv  lithuanian lt  malay ms  norwegian nb  persian fa  polish pl pol
    portuguese pt por br  romanian ro  russian ru rus  serbian sr  slovak sk  slovenian sl  swahili sw
    spanish es spa español  swedish sv  tamil ta  thai th  turkish tr  ukrainian uk  urdu ur  welsh cy
    vietnamese vi  中文 汉语 英文 英语
"""
LANGUAGES = set(_LANGUAGE_NAMES.split())
_TEXTS = {"text", "sentence", "review", "comment", "tweet", "message", "content", "question", "评论", "文本"}
_TEXTS |= {"premise", "hypothesis"}
LABEL_NAMES = {"label", "labels", "gold_label", "class", "category", "sentiment", "target", "标签", "类别"}
PROMPTS = {"question", "prompt", "instruction", "query", "input", "user", "q", "问题", "指令"}
ANSWERS = {"answer", "answers", "response", "completion", "output", "assistant", "a", "回答", "答案"}
_USUAL = {"id", "sentences", "language", "pair", "a", "b", "score"}.union(
    _TEXTS, LABEL_NAMES, _SOURCES, _TARGETS, LANGUAGES, PROMPTS, ANSWERS
)
_TITLE_ROWS = 4
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")


class Choice(NamedTuple):
    """A table's body, still to be read, and each of its rows' cells in the chosen columns."""

    names: list[str] | None
    width: int  # of each row
    used: list[str]  # the chosen columns' names, or their numbers
    rows: Iterator[tuple[Row, list[str]]]


def choose(
    table: Table, count: int, columns: ColumnChoice | None = None, header: bool | None = None
) -> Choice:
    """Take `count` columns: those asked for, or those named source and target, or else the first.

    Unless `header` says, row 1 is a header if `columns` names its cells or they are usual column names.
    """
    wanted = None if columns is None else parse_columns(columns, count)
    names, rows, rest = table.names, table.rows, table.rest
    if names is None and rows:
        rows = without_titles(table, header)
        top = rows[0].cells
        first = [cell.strip() for cell in top]
        if header or (header is None and (_is_named(wanted) or has_usual_header(rows))):
            names, rows = first, [row for row in rows[1:] if row.cells != top]
            rest = (row for row in rest if row.cells != top)
    if not rows:
        raise InputError(f"{table.origin} has no rows of data")
    width = len(names) if names else Counter(len(row.cells) for row in rows).most_common(1)[0][0]

    def fitted(row: Row) -> Row:
        return row if len(row.cells) == width else row._replace(cells=(row.cells + [""] * width)[:width])

    if wanted is None:
        chosen = [[i] for i in _default_columns(table.origin, names, list(map(fitted, rows)), count)]
    else:
        chosen = [[find_column(part, names, width, table) for part in parts] for parts in wanted]
    needed = max(map(max, chosen)) + 1

    def taken(row: Row) -> tuple[Row, list[str]]:
        if not table.names and (len(row.cells) < needed or "".join(row.cells[width:]).strip()):
            raise InputError(
                f"row {row.number} of {table.origin} has {len(row.cells)} cell(s) where others have {width}: "
                "look for a missing delimiter, or one inside a cell that is not quoted"
            )
        row = fitted(row)
        return row, [" ".join([row.cells[i].strip() for i in parts]).strip() for parts in chosen]

    used = ["+".join((names and names[i]) or str(i + 1) for i in parts) for parts in chosen]
    return Choice(names, width, used, map(taken, chain(rows, rest)))


def parse_columns(columns: ColumnChoice, count: int) -> list[list[str]]:
    items = columns.split(",") if isinstance(columns, str) else columns
    if len(items) != count:
        raise InputError(f"--columns needs {count} column(s) here, not {len(items)}: {columns}")
    return [[part.strip() for part in str(item).split("+")] for item in items]


def without_titles(table: Table, header: bool | None) -> list[Row]:
    """Leave out what is above the table, such as a title or Excel's `sep=;`.

    With `--no-header` every row is data. With `--header`, a first row as wide as the table is the header.
    """
    rows, first = table.rows, 0
    wide = [i for i, row in enumerate(rows[:10]) if len(_filled(row)) > 1]
    if header is False:
        first = int(bool(re.fullmatch("sep=.?", "".join(rows[0].cells))))
    elif wide and 2 * sum(len(row.cells) > 1 for row in rows[wide[0] :]) > len(rows) - wide[0]:
        first = wide[0]
        # The header of a table with one named column has one filled cell, as a title has.
        above = rows[first - 1 :]
        if first and len(above[0].cells) >= len(above[1].cells) and not is_usual_header(above[1].cells):
            is_given = header and above[1].number == above[0].number + 1 and not has_usual_header(above[1:])
            first -= bool(has_usual_header(above) or is_usual_header(_filled(above[0])) or is_given)
    if header is None and rows[first:] and not has_usual_header(rows[first:]):
        # A title may hold the delimiter.
        first = next((i for i in wide[:_TITLE_ROWS] if _names_roles(rows[i].cells)), first)
    if first and rows[first:]:
        log.warning(f"Skipped what is above row {rows[first].number} of {table.origin}, as a title.")
    return rows[first:] or rows


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell.strip()]


def _names_roles(cells: list[str]) -> bool:
    """Whether one cell names what a model reads, and another what it writes."""
    names = {composed(cell).strip().casefold() for cell in cells}
    return bool(names & (_SOURCES | _TEXTS) and names & (_TARGETS | LABEL_NAMES))


def _is_named(wanted: list[list[str]] | None) -> bool:
    return any(not part.isdecimal() for parts in wanted or [] for part in parts)


def has_usual_header(rows: list[Row]) -> bool:
    """Whether the first row has usual names, or names above a column of numbers, such as pandas' index."""
    top, *body = ([cell.strip() for cell in row.cells] for row in rows[:20])
    if is_usual_header(top) or "text" in map(str.casefold, top):
        return True
    columns = zip(*(cells for cells in body if len(cells) == len(top)), strict=True)
    has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in columns)
    are_names = all(0 < len(cell) <= 30 and not _NUMBER.fullmatch(cell) for cell in top[not top[0] :])
    return has_numbers and are_names and len(top) > 1


def is_usual_header(cells: list[str]) -> bool:
    return sum(bool(words := _words(cell)) and words <= _USUAL for cell in cells) >= min(2, len(cells))


def is_text_name(name: str) -> bool:
    """Such as `review`, `text_a`, `text_pair` or `sentence 2`."""
    return bool(words := _words(name) - {"a", "b", "pair"}) and words <= _TEXTS


def in_reading_order(texts: list[int], names: list[str]) -> list[int]:
    """A pair's columns, with one called a hypothesis, pair, 2 or B second wherever it stands."""
    return sorted(texts, key=lambda i: bool(re.search(r"hypothesis|pair$|2$|[\s_-]b$", names[i].casefold())))


def is_serial(name: str) -> bool:
    return name.strip().casefold() in _SERIALS or "id" in _words(name)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\s\d_\-()]+", composed(name).casefold()))


def _default_columns(origin: str, names: list[str] | None, rows: list[Row], count: int) -> list[int]:
    width = len(rows[0].cells)
    if width < count:
        raise InputError(
            f"{origin} has one column. Give a table with {count} columns (in a .tsv, between tabs), "
            f"or {count} files with one sentence a line"
        )
    folded = [name.strip().casefold() for name in names or []]
    for roles in [(_SOURCES, _TARGETS)[:count], *[(PROMPTS, ANSWERS)] * (count == 2)]:
        named = [[i for i, name in enumerate(folded) if name in usual] for usual in roles]
        if all(len(indices) == 1 for indices in named):
            return [indices[0] for indices in named]
    if len(texts := [i for i, name in enumerate(folded) if is_text_name(name)]) == count:
        return in_reading_order(texts, folded)
    filled = [i for i in range(width) if any(row.cells[i].strip() for row in rows)]
    useful = [i for i in filled if not names or not (is_serial(folded[i]) or folded[i] == "label")]
    useful = useful if len(useful) >= count else filled
    chosen = useful[:count] if len(useful) >= count else list(range(count))
    if len(useful) > count or (names and count > 1):
        described = " then ".join(names[i] if names else str(i + 1) for i in chosen)
        numeric = len(useful) > count and all(row.cells[chosen[0]].strip().isdecimal() for row in rows[1:])
        message = f"Using column(s) {described} of {origin}; --columns chooses others."
        log.log(logging.WARNING if numeric else logging.INFO, message)
    return chosen


def find_column(column: str, names: list[str] | None, width: int, table: Table) -> int:
    origin = table.origin
    for fold in (composed, lambda name: " ".join(composed(name).casefold().split())):
        found = [i for i, name in enumerate(names or []) if fold(name.strip()) == fold(column)]
        if len(found) > 1:
            raise InputError(f"{origin} has {len(found)} columns called {column!r}: choose one by its number")
        if found:
            return found[0]
    if column in table.paths:
        return table.paths.index(column)
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    offered = f"its first row is {', '.join(names):.200}" if names else f"they are numbered 1 to {width}"
    raise InputError(f"{origin} has no column {column!r}: {offered}")
