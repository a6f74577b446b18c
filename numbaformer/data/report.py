"""What was read from a data set, and what was left out of it."""

from array import array
from collections import defaultdict
from collections.abc import Mapping

from numbaformer.data.sources import Data, paths_of
from numbaformer.notices import list_lines

_LABELS_SHOWN = 30


class LoadReport:
    """Readers note the columns, and tasks the rest."""

    def __init__(self, data: Data | None = None, role: str = "") -> None:
        self.origin, self.role = " and ".join(paths_of(() if data is None else data) or ["memory"]), role
        self.rows = 0  # those that are left out too
        self.columns: list[str] = []
        self.has_flags = False  # whether each label has a column of 0 and 1
        self.labels: Mapping[str, int] = {}
        self.merges: list[str] = []  # of labels' spellings
        self.left_out: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))  # lines, by the reason

    def warnings(self) -> list[str]:
        return self.merges + [
            f"Left out {list_lines(lines)} of the {self.role} data: {reason}."
            for reason, lines in self.left_out.items()
        ]

    def summary(self, noun: str, label_noun: str = "Labels") -> str:
        """`noun` is what a row is called."""
        parts = [f"Read {self.rows:,} {self.role} {noun} from {self.origin}."]
        if self.columns:
            parts.append(f"Columns: {', '.join(self.columns)}.")
        if counts := sorted(self.labels.items(), key=lambda item: -item[1]):
            shown = ", ".join(f"{label} ({count:,})" for label, count in counts[:_LABELS_SHOWN])
            more = f" and {len(counts) - _LABELS_SHOWN:,} more" if len(counts) > _LABELS_SHOWN else ""
            parts.append(f"{label_noun}: {shown}{more}.")
        parts += [f"Left out {len(lines):,}: {reason}." for reason, lines in self.left_out.items()]
        return " ".join(parts)
