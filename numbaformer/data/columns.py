"""A table's column, and what its name and its first cells say about it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from numbaformer.data import names
from numbaformer.data.labels import as_list, is_gap, label_key
from numbaformer.data.numbers import is_number
from numbaformer.data.table import Cell, Table, cell_text

FLAGS = dict.fromkeys(["1", "true", "yes", "是"], True) | dict.fromkeys(["0", "false", "no", "否", ""], False)

_SAMPLE = 1000  # cells, from all over the column
_STAMP = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?([ T][\d:.]+\S*)?|https?://\S+|[0-9a-f-]{32,64}|CC[- ]BY.*")


@dataclass(frozen=True, eq=False)
class Column:
    key: str  # in a record
    name: str  # as the file spells it; empty if it has none
    number: int  # counted from 1; 0 for an object, whose fields are counted, or if a layout made it
    cells: Sequence[Cell]  # of the table's first rows, blank ones too
    parent: str = ""  # the key of the object that it was lifted from
    index: int | None = None  # among a row's cells
    is_under_header: bool = True
    path: str = ""  # its name in full, such as `reply.text`

    @property
    def title(self) -> str:
        return self.name or str(self.number)

    def is_called(self, pattern: str) -> bool:
        return bool(self.name) and names.matches(pattern, self.name)

    @cached_property
    def filled(self) -> list[Cell]:
        return [cell for cell in self.cells if (cell.strip() if isinstance(cell, str) else cell)]

    @cached_property
    def sample(self) -> list[Cell]:
        return self.filled[:: len(self.filled) // _SAMPLE + 1]

    @cached_property
    def texts(self) -> list[str]:
        """The sample, with any list or object spelled out."""
        return [cell_text(cell).strip() for cell in self.sample]

    @cached_property
    def values(self) -> set[str]:
        """The different cells. If they are few, spellings of one label count as one."""
        distinct = {cell_text(cell) for cell in self.filled}
        return set(map(label_key, distinct)) if len(distinct) <= _SAMPLE else distinct

    @cached_property
    def lists(self) -> list[list[Any]]:
        """The sample as lists, if every cell of it is one or spells one."""
        found = []
        for cell in self.sample:
            if (items := as_list(cell)) is None:
                return []
            found.append(items)
        return found

    @property
    def holds_structures(self) -> bool:
        return not all(isinstance(cell, str) for cell in self.sample)

    @cached_property
    def holds_turns(self) -> bool:
        return any(map(as_turns, self.sample[:100]))

    @cached_property
    def holds_numbers(self) -> bool:
        """Mostly: a stray cell gets a message of its own."""
        return 2 * sum(map(is_number, self.texts)) >= len(self.texts)

    @cached_property
    def holds_flags(self) -> bool:
        """Whether it says yes or no, with perhaps a few marks of doubt."""
        if len(self.values) > 6 or not self.values & FLAGS.keys():
            return False
        strays = [key for key in map(label_key, self.texts) if key not in FLAGS and not is_gap(key)]
        most = 0.1 if all(map(is_number, strays)) else 0.5  # other numbers make it a count or a rating
        return len(strays) < most * len(self.texts)

    @cached_property
    def is_short(self) -> bool:
        joined = "".join(self.texts)
        return len(joined) < 16 * len(self.texts) and joined.count(" ") < 1.5 * len(self.texts)

    @property
    def could_be_labels(self) -> bool:
        """Whether there are few values, and short ones."""
        return self.is_short and len(self.values) <= min(50, len(self.filled) // 3)

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1 and len(self.filled) == len(self.cells) > 1

    @cached_property
    def is_id(self) -> bool:
        """By its name, or since it counts the rows."""
        is_index = self.is_under_header and not self.name and self.holds_numbers  # as pandas writes it
        if is_index or self.is_called(names.ID):
            return True
        if self.is_called(f"{names.SCORE}|{names.LABEL}") or len(self.values) < max(len(self.filled), 12):
            return False
        numbers = [int(value) for value in self.values if value.isdecimal() and len(value) < 20]
        return len(numbers) == len(self.values) and max(numbers) - min(numbers) < len(numbers)

    @cached_property
    def is_note(self) -> bool:
        """Whether it is an id, a date, a link or a remark."""
        is_named = self.is_called(names.NOTE) or self.parent in ("meta", "metadata")
        return self.is_id or is_named or self.holds_stamps

    @property
    def holds_stamps(self) -> bool:
        """Dates, links, hashes or a licence."""
        return all(map(_STAMP.fullmatch, self.texts))

    @property
    def is_harmless(self) -> bool:
        return self.is_note or self.is_constant

    @property
    def holds_sentences(self) -> bool:
        text = "".join(self.texts)
        chinese = sum(character > "\u2e80" for character in text)  # which has no spaces
        return text.count(" ") + chinese / 3 >= 2 * len(self.texts) and not self.holds_structures


def columns_of(table: Table) -> list[Column]:
    """A column with no name, or with another's, has its place as its key."""
    usual_width = Counter(len(row.cells) for row in table.rows).most_common(1)[0][0]
    spelled = table.names or [""] * usual_width
    paths = table.paths or [(name,) for name in spelled]
    uses = Counter(map(names.folded, spelled))
    objects = {path[:1] for path in paths if path[1:]}
    numbers, columns = count(1), []
    for i, (name, path) in enumerate(zip(spelled, paths, strict=True)):
        column = Column(
            key=names.folded(name) if name and uses[names.folded(name)] == 1 else f"#{i + 1}",
            name=name,
            number=0 if path in objects else next(numbers),
            cells=[row.cells[i] if i < len(row.cells) else "" for row in table.rows],
            parent=names.folded(path[0]) if path[1:] else "",
            index=i,
            is_under_header=bool(table.names),
            path=".".join(path),
        )
        columns.append(column)
    return columns


def as_turns(cell: Cell) -> list[dict[str, Any]] | None:
    """The messages or the exchanges that a cell holds or spells, if it does."""
    items = [cell] if isinstance(cell, dict) else as_list(cell)
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    keys = set(items[0])
    has_content = keys & {"content", "value", "text", "parts", "tool_calls"}
    is_message = keys & {"role", "from", "speaker"} and has_content
    is_exchange = keys & {"human", "user", "input"} and keys & {"assistant", "gpt", "bot", "output"}
    return items if is_message or (is_exchange and not isinstance(cell, dict)) else None
