"""Texts with labels: finding a table's columns and its header, and telling labels apart."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numbaformer.errors import InputError
from numbaformer.text.account import Account
from numbaformer.text.columns import (
    LABEL_NAMES,
    choose,
    in_reading_order,
    is_serial,
    is_text_name,
    is_usual_header,
    without_titles,
)
from numbaformer.text.data import Data, Reading, one_table
from numbaformer.text.tables import Table

log = logging.getLogger(__name__)

_GAP = re.compile(r"NaN|nan|#N/A|#[A-Z/0]+[!?]")  # what pandas and spreadsheets write for no value


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # one, or a pair
    label: str
    line: int


def label_key(label: str) -> str:
    """Labels that differ only in letter case, spaces or a final full stop are one, and so are 1 and 1.0."""
    key = re.sub(r"(?<=\w)\.$", "", " ".join(unicodedata.normalize("NFKC", label).split()).casefold())
    if re.fullmatch(r"-?\d{1,15}(\.\d+)?(e\+0\d)?", key) and not key.isdecimal() and float(key).is_integer():
        return str(int(float(key)))
    return key


def distinct_labels(labels: Iterable[str]) -> list[str]:
    """Each label in its commonest spelling. Whole numbers come in order, and then words."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        key = label_key(label)
        spellings.setdefault(key, key if _is_whole(key) else label)
    order = sorted(spellings, key=lambda key: (0, int(key), "") if _is_whole(key) else (1, 0, key))
    return [spellings[key] for key in order]


def read_labelled(
    data: Data, reading: Reading, known: Sequence[str] = (), account: Account | None = None
) -> list[Labelled]:
    """Every row of a table. The `known` labels, if there are any yet, help to find their column."""
    table, keys = one_table(data, reading), set(map(label_key, known))
    if not table.rows:
        raise InputError(f"{table.origin} has no rows of data")
    if table.names is None:
        table = table._replace(rows=without_titles(table, reading.header))
    columns, header = reading.columns, reading.header
    if columns is None:
        columns, header = _find_columns(table, header, keys)
    items = [str(item).strip() for item in (columns.split(",") if isinstance(columns, str) else columns)]
    if len(items) not in (2, 3):
        raise InputError(f"--columns needs a text and a label, or two texts and a label, not {columns}")
    if header is None and table.names is None and all(re.fullmatch(r"[\d+ ]+", item) for item in items):
        header = _has_header(table, int(items[-1].split("+")[0]) - 1, keys)
    choice, spelled = choose(table, len(items), items, header), reading.spelled
    rows = [
        Labelled(tuple(map(spelled, texts)), "" if _GAP.fullmatch(label) else spelled(label), row.number)
        for row, (*texts, label) in choice.rows
    ]
    if account is not None:
        account.rows, account.columns = len(rows), choice.used
    return rows


def _is_whole(key: str) -> bool:
    return re.fullmatch(r"-?\d{1,18}", key) is not None


def _are_short(cells: list[str]) -> bool:
    joined = "".join(cells)
    return len(joined) < 16 * len(cells) and joined.count(" ") < 1.5 * len(cells)


def _column(table: Table, index: int) -> list[str]:
    return [label_key(row.cells[index]) if 0 <= index < len(row.cells) else "" for row in table.rows]


def _has_header(table: Table, label: int, known: set[str]) -> bool:
    """Row 1 is a header if its names are usual, or if its label, unlike the others, never recurs."""
    first, *others = _column(table, label)
    if first in known or _is_whole(first):
        return False
    if is_usual_header(table.rows[0].cells) or (first in LABEL_NAMES and first not in others):
        return True
    recur = len(others) >= 2 * len(set(others)) > 0 or (bool(others) and set(others) <= known)
    if lone := (bool(first) and first not in others and recur):
        log.info(f"Took row {table.rows[0].number} of {table.origin} as its header; --no-header keeps it.")
    return lone


def _find_columns(table: Table, header: bool | None, known: set[str]) -> tuple[list[int], bool | None]:
    """The texts' columns and then the label's, counted from 1, and whether there is a header."""
    top = [name.strip() for name in table.names or table.rows[0].cells]
    skipped = int(table.names is None and header is not False and len(table.rows) > 1)
    cells = {i: [cell for cell in _column(table, i)[skipped:] if cell] for i in range(len(top))}
    filled = [i for i in cells if cells[i]]
    if len(filled) < 2:
        raise InputError(
            f"{table.origin} has one column. Give a table with a text and a label in each row, "
            "between commas, semicolons or tabs"
        )
    numeric = {i for i in filled if all(re.fullmatch(r"[-+]?[\d.,:/ e-]*\d", cell) for cell in cells[i])}
    named = [i for i in filled if header is not False and top[i].casefold() in LABEL_NAMES]
    preferred = [i for i in named if top[i].casefold().startswith("label")]
    familiar = [i for i in filled if 2 * sum(cell in known for cell in cells[i]) > len(cells[i])]

    def variety(i: int) -> tuple[int, bool, int]:
        """A label's column has few different cells, and is short, and comes last. It must vary, though."""
        distinct = len(set(cells[i]))
        return distinct if distinct > 1 or i in familiar else len(cells[i]), not _are_short(cells[i]), -i

    label = min(preferred or named or familiar or filled, key=variety)
    if header is None and table.names is None:
        header = _has_header(table, label, known)
    names = top if header or table.names else [""] * len(top)
    others = [i for i in filled if i != label and not (names[i] and is_serial(names[i]))]
    texts = [i for i in others if is_text_name(names[i])] or [i for i in others if i not in numeric] or others
    # A second column of few, short values could as well be the label.
    rivals = [i for i in others if len(set(cells[i])) <= min(50, len(cells[i]) // 3) and _are_short(cells[i])]
    rivals = [i for i in rivals if len(others) > 1 and not is_text_name(names[i])]
    if not 1 <= len(texts) <= 2 or set(rivals) & set(texts) or (rivals and not (named or familiar)):
        offered = ", ".join(names[i] or str(i + 1) for i in filled)
        raise InputError(
            f"it is not clear which columns of {table.origin} ({offered:.200}) hold the text and the label: "
            "give --columns TEXT,LABEL or --columns TEXT,TEXT,LABEL"
        )
    texts = in_reading_order(texts, names)
    if len(filled) > 2:
        described = [names[i] or str(i + 1) for i in (*texts, label)]
        log.info(
            f"Using column(s) {' and '.join(described[:-1])} of {table.origin} as the text and "
            f"{described[-1]} as the label; --columns chooses others."
        )
    return [i + 1 for i in (*texts, label)], header
