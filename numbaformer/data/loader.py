"""A run's training and validation data, and what the user should be told of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError

Item = TypeVar("Item")

_ITEMS_AT_ONCE = 2048
_FEW_COPIES = 4  # with more, an item may be all that its label has


def _without_number(row: Any) -> str:
    """The content of a row that ends with its line's number."""
    return repr(row[:-1])


class Loader:
    """What it reads is spooled beside `folder`, so it need not fit in memory."""

    def __init__(
        self, data: Data, valid: Data | None, reading: Reading, seed: int, folder: Path | None
    ) -> None:
        self.data, self.valid, self.reading, self.seed, self.folder = data, valid, reading, seed, folder
        self.reports = {
            "training": LoadReport(data, "training"),
            "validation": LoadReport(valid, "validation"),
        }
        self.notes, self.warnings = list[str](), list[str]()
        self.holds_out = True  # False if reading finds that every row must be learned
        self.drops_copies = True  # of the held-out items, from the training part

    def split(
        self,
        read: Callable[[Data, LoadReport], Iterable[Item]],
        noun: str,
        eligible: Callable[[Spool[Item]], Sequence[int] | None] | None = None,
        content: Callable[[Item], str] = _without_number,
    ) -> dict[str, Spool[Item]]:
        """The items of each role. With no validation data, one in twenty is held out, up to 1,000.

        `eligible` says which items may be, if not all. If none may, there is no validation part.
        Items with the same `content` are copies.
        """
        items = self.spool(read(self.data, self.reports["training"]))
        self.remember_columns()
        if self.valid is not None:
            return {"training": items, "validation": self.spool(read(self.valid, self.reports["validation"]))}
        if not self.holds_out:
            return {"training": items}
        if len(items) < 2:
            raise InputError("one example is too few to train and validate on: give more, or --valid")
        if (choices := eligible(items) if eligible else None) is None:
            choices = range(len(items))
        if not (count := min(1000, max(1, len(items) // 20), len(choices))):
            return {"training": items}
        self.notes.append(f"Held out {count:,} {noun} for validation; --valid gives your own.")
        held = np.random.default_rng(self.seed).choice(len(choices), count, replace=False)
        validation = items.withhold({choices[i] for i in held.tolist()})
        if self.drops_copies:
            self._drop_copies(items, list(map(content, validation)), content, noun)
        return {"training": items, "validation": validation}

    def _drop_copies(
        self, items: Spool[Item], held: list[str], content: Callable[[Item], str], noun: str
    ) -> None:
        """A copy of a held-out item would flatter validation. One with many is worth learning, though."""
        wanted = set(held)
        copies = Counter(each for each in map(content, items) if each in wanted)
        dropped = {each: count for each, count in copies.items() if count <= _FEW_COPIES}
        if 0 < (count := sum(dropped.values())) < len(items):
            items.drop(lambda item: content(item) in dropped)
            self.notes.append(f"Left out the copies of those {noun}, {count:,} in all.")
        if common := sum(copies[each] > _FEW_COPIES for each in held):
            self.notes.append(
                f"Many copies of {common:,} of the held-out {noun} are trained on, which flatters validation."
            )

    def remember_columns(self) -> None:
        """Once the training data is read, its columns are looked for in the validation data."""
        self.reading = replace(self.reading, remembered=self.reports["training"].remembered)

    def spool(self, items: Iterable[Item]) -> Spool[Item]:
        return Spool(in_blocks(items, _ITEMS_AT_ONCE), self.folder)

    def summarise(self, noun: str, label_noun: str) -> None:
        """Say what was read, ahead of any other note."""
        reports = self.reports.values()
        self.notes[:0] = [report.summary(noun, label_noun) for report in reports if report.rows]
        self.warnings[:0] = [warning for report in reports for warning in report.warnings()]
