"""Several tables as one data set. Each has its own format, header and order of columns."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading, paths_of
from numbaformer.errors import InputError
from numbaformer.notices import LINES_A_TABLE

log = logging.getLogger(__name__)

Example = TypeVar("Example", bound=tuple[Any, ...])
More = ParamSpec("More")
Reader = Callable[Concatenate[Data, Reading, LoadReport, More], Iterator[Example]]

_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")


def each_table(read: Reader[More, Example]) -> Reader[More, Example]:
    """Make a reader of one table take several. Its examples must end with their lines' numbers."""

    def read_all(
        data: Data, reading: Reading, report: LoadReport, /, *more: More.args, **named: More.kwargs
    ) -> Iterator[Example]:
        paths = paths_of(data)
        if paths is None or len(paths) == 1:
            yield from read(data, reading, report, *more, **named)
            return
        _check_files(paths, report.role)
        kinds: dict[object, str] = {}  # the first file with each kind of example
        for number, path in enumerate(paths):
            own, shift = LoadReport(path, report.role), number * LINES_A_TABLE
            for *fields, line in _naming(path, read(path, reading, own, *more, **named)):
                kinds.setdefault(_kind(fields), path)
                if len(kinds) > 1:
                    raise InputError(
                        f"{path} has the columns {', '.join(own.columns)}, which make another kind of "
                        f"example than those of {paths[0]}: {', '.join(report.columns)}"
                    )
                yield cast(Example, (*fields, line + shift))
            report.add(own, shift)
            reading = replace(reading, remembered=reading.remembered or own.remembered)

    read_all.__doc__ = read.__doc__
    return read_all


def _check_files(paths: list[str], role: str) -> None:
    seen: dict[str, str] = {}
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise InputError(f"{seen[real]} is given twice")
        seen[real] = path
    held_out = [path for path in paths if _HELD_OUT.search(Path(path).name.lower())]
    if role == "training" and 0 < len(held_out) < len(paths):
        log.warning(f"{held_out[0]} is trained on too. To validate on it instead, put --valid before it.")


def _naming(path: str, examples: Iterator[Example]) -> Iterator[Example]:
    """An error that speaks of "the training data" must say which file it means."""
    try:
        yield from examples
    except InputError as error:
        if path in str(error):
            raise
        raise InputError(f"{path}: {error}") from None


def _kind(fields: list[Any]) -> object:
    """How many texts an example has, and the type of its target."""
    texts = fields[0]
    return len(texts) if isinstance(texts, tuple) else 1, type(fields[-1])
