"""What befell a text on its way through a model. A notice travels with that text's result."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

log = logging.getLogger(__name__)

LINES_A_TABLE = 10**12  # among several tables, each one's lines are numbered from a multiple of this

Code = Literal[
    "truncated",  # the input was cut
    "length",  # the output was cut
    "context",  # the start of the prompt slid out of the model's context
    "unknown_text",  # the vocabulary cannot spell the input
]


class Notice(TypedDict):
    code: Code
    message: str  # a sentence about one text, which does not say where that text stands


def with_notices(result: dict[str, Any], notices: Iterable[Notice]) -> dict[str, Any]:
    """A result has the key `notices` only if there are any."""
    found = list(result.get("notices", ()))
    for notice in notices:
        if notice not in found:
            found.append(notice)
    return {**result, "notices": found} if found else result


def warn_of(results: Iterable[Mapping[str, Any]], lines: Iterable[int], place: str = "") -> None:
    """Log each distinct notice once, with its lines, for a caller who does not get the notices themselves.

    `place` says where the lines are, as in "the evaluation data".
    """
    noticed: defaultdict[str, list[int]] = defaultdict(list)
    for result, line in zip(results, lines, strict=True):
        for notice in result.get("notices", ()):
            noticed[notice["message"]].append(line)
    for message, numbers in noticed.items():
        where = list_lines(numbers).capitalize()
        log.warning(f"{where} of {place}: {message}" if place else f"{where}: {message}")


@contextmanager
def unlogged_tasks() -> Iterator[None]:
    """Within it, the tasks log only their errors."""
    tasks_log = logging.getLogger("numbaformer.tasks")
    level = tasks_log.level
    tasks_log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        tasks_log.setLevel(level)


def list_lines(numbers: Sequence[int]) -> str:
    """The first few line numbers, for a message."""
    return f"line{'s' * (len(numbers) > 1)} {first_few(numbers, 5, show=_line)}"


def _line(number: int) -> str:
    table, line = divmod(number, LINES_A_TABLE)
    return f"{line} (table {table + 1})" if table else str(line)


def first_few(
    items: Sequence[object], most: int, separator: str = ", ", show: Callable[[Any], str] = str
) -> str:
    shown = separator.join(map(show, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
