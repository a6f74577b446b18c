"""Reading bench/results, and writing its figures as cells."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

FOLDER = Path(__file__).parents[1] / "results"
# By folder, with the latest first.
MACHINES = {"zen4": "Zen 4", "zen5": "Zen 5", "zen3": "Zen 3", "h100": "Sapphire Rapids with an H100"}


class Results:
    """It notes the files that a table reads, for that table's caption."""

    def __init__(self) -> None:
        self._commits: dict[str, dict[str, None]] = {}  # by machine

    def read(self, machine: str, name: str) -> Any:
        """The whole file, or None if there is none."""
        if not (path := FOLDER / machine / f"{name}.json").exists():
            return None
        return json.loads(path.read_text("utf-8"))

    def of(self, machine: str, name: str, stage: str | None = None) -> Any:
        """A file's results, or those of one stage of a GPU's report."""
        report = self.read(machine, name)
        report = report[stage] if stage else report
        commit = report["machine"].get("commit", "").removesuffix("-dirty")
        self._commits.setdefault(machine, {})[commit] = None
        return report["results"]

    def machines(self, name: str) -> list[str]:
        return [machine for machine in MACHINES if self.read(machine, name)]

    def latest(self, name: str, job: str | None = None) -> Any:
        """From the latest machine that has this file, or this job in it."""
        for machine in self.machines(name):
            if job is None:
                return self.of(machine, name)
            if job in self.read(machine, name)["results"]:
                return self.of(machine, name)[job]
        raise LookupError(f"no {name}.json in {FOLDER} has {job or 'results'}")

    def caption(self) -> str:
        places = []
        for machine, commits in self._commits.items():
            known = ", ".join(filter(None, commits))
            places.append(f"{MACHINES[machine]} at {known}" if known else MACHINES[machine])
        return f"<sub>{'; '.join(places)}</sub>"


def number(value: float) -> str:
    """With three digits, or more before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def speed(ratio: float) -> str:
    return f"**{ratio:.2f}×**"


def with_spread(rounds: list[float]) -> str:
    return f"{number(median(rounds))} ({span(rounds)})"


def span(values: Iterable[float], form: str = "") -> str:
    """The least and the most."""
    ordered = sorted(values)
    ends = [format(end, form) if form else number(end) for end in (ordered[0], ordered[-1])]
    return "–".join(dict.fromkeys(ends))
