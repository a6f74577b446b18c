"""What was read from a data set, and what was left out of it."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from numbaformer.data.sources import Data, Remembered, paths_of
from numbaformer.notices import LINES_A_TABLE, first_few, list_lines

log = logging.getLogger(__name__)

_LABELS_SHOWN = 30


class LoadReport:
    """Readers note the columns, and tasks the rest."""

    def __init__(self, data: Data | None = None, role: str = "") -> None:
        self._origins = paths_of(() if data is None else data) or ["memory"]
        self.origin, self.role = " and ".join(self._origins), role
        self.rows = 0  # those that are left out too
        self.columns: list[str] = []
        self.unused: list[str] = []
        self.layouts: list[str] = []  # those of other tools, in which the data was found to be
        self.remembered: Remembered | None = None  # the columns, for the model to keep
        self.label_type: str | None = None  # of a caller's own labels, if they are not text
        self.parts_left_out = Counter[tuple[str, str]]()  # of rows that were kept: what they are, and why
        self.has_flags = False  # whether each label has a column of 0 and 1
        self.labels: Mapping[str, int] = {}
        self.objects: dict[str, Any] = {}  # a caller's pictures in memory, by the names that rows give them
        self.merges: list[str] = []  # of labels' spellings
        self.left_out: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))  # lines, by the reason

    def add(self, other: "LoadReport", shift: int) -> None:
        """Take in what was read from one of several tables, whose lines are numbered from `shift` on."""
        self.rows += other.rows
        for name in ("columns", "unused", "layouts"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))
        self.remembered = self.remembered or other.remembered
        self.has_flags |= other.has_flags
        self.parts_left_out += other.parts_left_out
        for reason, lines in other.left_out.items():
            self.left_out[reason].extend(line + shift for line in lines)

    def row(self, line: int) -> str:
        """Where a row is, for a message."""
        table, number = divmod(line, LINES_A_TABLE)
        return f"row {number} of {self._origins[table]}"

    def warnings(self) -> list[str]:
        place = f"of the {self.role} data"
        rows = [f"Left out {list_lines(lines)} {place}: {why}." for why, lines in self.left_out.items()]
        parts = [
            f"Left out {count:,} {what} {place}: {why}." for (what, why), count in self.parts_left_out.items()
        ]
        return self.merges + rows + parts

    def warn(self) -> None:
        for warning in self.warnings():
            log.warning(warning)

    def summary(self, noun: str, label_noun: str = "Labels") -> str:
        """`noun` is what a row is called."""
        parts = [f"Read {self.rows:,} {self.role} {noun} from {self.origin}."]
        for title, listed in (("Columns", self.columns), ("Unused", self.unused), ("Layout", self.layouts)):
            if listed:
                parts.append(f"{title}: {', '.join(listed):.500}.")
        if counts := sorted(self.labels.items(), key=lambda item: -item[1]):
            counted = [f"{label} ({count:,})" for label, count in counts]
            parts.append(f"{label_noun}: {first_few(counted, _LABELS_SHOWN)}.")
        parts += [f"Left out {len(lines):,}: {reason}." for reason, lines in self.left_out.items()]
        return " ".join(parts)
