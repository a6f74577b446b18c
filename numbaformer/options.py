"""An option is declared once, as a dataclass field with its rule and its help.

It is then a Python keyword, a TOML key and a command-line option, all checked by the same rule.
"""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from numbaformer.errors import InputError


class Rule(NamedTuple):
    kind: type
    wanted: str
    holds: Callable[[Any], bool] = lambda _: True


def whole(least: int, most: int | None = None) -> Rule:
    limits = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    return Rule(int, f"a whole number {limits}", lambda value: least <= value <= (most or math.inf))


def one_of(*names: str) -> Rule:
    return Rule(str, f"one of {', '.join(names)}", names.__contains__)


POSITIVE = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
FRACTION = Rule(float, "at least 0 and below 1", lambda value: 0 <= value < 1)
TEXT, FLAG = Rule(str, "text", bool), Rule(bool, "true or false")


def option(rule: Rule, default: Any = None, help: str = "", metavar: str = "") -> Any:
    """A field, which may be None if its default is. A flag's `metavar` may name its opposite."""
    return field(default=default, metadata={"rule": rule, "help": help, "metavar": metavar})


@dataclass(frozen=True)
class Options:
    """Checks each option, and stores it as a plain Python value, since a GPU's launch takes no other."""

    def __post_init__(self) -> None:
        for each in fields(self):
            rule, value = each.metadata.get("rule"), getattr(self, each.name)
            if rule is None or (value is None and each.default is None):
                continue
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            kind = {int: Integral, float: Real}.get(rule.kind, rule.kind)
            fits = (
                value in (True, False)
                if kind is bool
                else isinstance(value, kind) and not isinstance(value, bool)
            )
            if fits and rule.kind is float and isinstance(value, int) and abs(value) > sys.float_info.max:
                value = math.inf if value > 0 else -math.inf
            if not fits or not rule.holds(value):
                raise InputError(f"{each.name.rstrip('_')} must be {rule.wanted}, not {value!r:.80}")
            object.__setattr__(self, each.name, rule.kind(value))
