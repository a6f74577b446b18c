"""Which layers, heads or features a picture shows."""

from collections.abc import Iterable
from numbers import Integral
from typing import TypeAlias

from numbaformer.errors import InputError

Choice: TypeAlias = int | str | Iterable[int]
"""A number, several of them in a list or between commas, or `all`."""


def chosen(choice: Choice, among: range, what: str) -> list[int]:
    if isinstance(choice, str) and choice == "all":
        return list(among)
    parts = choice.split(",") if isinstance(choice, str) else choice
    names = [str(part).strip() for part in (parts if isinstance(parts, Iterable) else [parts])]
    known = {str(number): number for number in among}
    for name in names or [repr(choice)]:
        if name not in known:
            offer = f"{among[0]} to {among[-1]}, a list of them, or all" if among[1:] else str(among[0])
            raise InputError(f"there is no {what} {name or repr(name):.40}: choose {offer}")
    return [known[name] for name in dict.fromkeys(names)]


def check_count(value: object, name: str, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
