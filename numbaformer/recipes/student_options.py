"""The options of `distil`. Each is a command-line option and a Python keyword."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from numbaformer.errors import InputError
from numbaformer.options import Options, Rule, one_of, option, whole
from numbaformer.training.settings import Settings

TEACHER, SCRATCH = "teacher", "scratch"
# The settings that it shares with `train`.
SHARED = (
    *("columns", "header", "encoding", "delimiter", "prefix"),
    *("lr", "seed", "epochs", "steps", "minutes", "device", "precision", "threads"),
)


@dataclass(frozen=True, kw_only=True)
class StudentOptions(Options):
    speedup: float = option(
        Rule(float, "a number above 1", lambda value: 1 < value < math.inf),
        10.0,
        "How many times as fast as the teacher the student should be. [default: 10]",
        "N",
    )
    start: str | None = option(
        one_of(TEACHER, SCRATCH),
        None,
        "Keep some of the teacher's layers, or train narrow ones. [default: the teacher's, if two can stay]",
        "teacher|scratch",
    )
    copies: int | None = option(
        whole(0), None, "How many edited copies to add to the texts, in all. [default: from the data]"
    )


def split_options(options: Mapping[str, Any]) -> tuple[StudentOptions, Settings]:
    given = {name: value for name, value in options.items() if value is not None}
    own = {each.name: given.pop(each.name) for each in fields(StudentOptions) if each.name in given}
    settings = Settings().updated(given)
    if others := given.keys() - set(SHARED):
        name = min(others).rstrip("_")
        raise InputError(f"{name} does not apply to distil, which shapes and trains the student itself")
    return StudentOptions(**own), settings
