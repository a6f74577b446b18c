"""The labels that a user names in place of examples, each perhaps with a description."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, TypeAlias

from numbaformer.data import names
from numbaformer.data.headers import TITLE_ROWS
from numbaformer.data.labels import MOST_LABELS, label_key
from numbaformer.data.lines import read_lines
from numbaformer.data.readers import is_table
from numbaformer.data.readers.base import suffix
from numbaformer.data.sources import Reading
from numbaformer.data.table import all_rows, cell_text
from numbaformer.errors import InputError
from numbaformer.files import parse_json
from numbaformer.text.unicode import check_characters, composed

Descriptions: TypeAlias = dict[str, str]
"""By each label's name, in the user's order. A description may be empty."""

_COMMA = re.compile("[,，、]")
_JSON = re.compile(r'\s*[\[{]\s*["\d\]}]')
_BEFORE_DESCRIPTION = re.compile(r"\t|:\s|：")
_HEADING = f"{names.LABEL}|(label )?names?|intent|topic"
_SURE_HEADING = "labels?( names?)?|标签|类别"  # which is never a label's own name
_DESCRIPTION = "(label )?(descriptions?|definitions?|meaning)|描述|说明"


def read_label_names(given: Any) -> Descriptions:
    """From a file, or from anything that `parse_label_names` takes."""
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.exists(given))
    if not is_file:
        if isinstance(given, str) and not (_COMMA.search(given) or _JSON.match(given)):
            raise InputError(f"there is no file {given:.200}, and a list of labels needs commas between them")
        return parse_label_names(given)
    if is_table(given) and suffix(given) != ".json":
        return _checked(_from_table(given))
    lines = [line for line in read_lines(given) if line.strip()]
    if suffix(given) == ".json":
        return parse_label_names(parse_json("\n".join(lines), os.fspath(given)))
    if len(lines) == 1:
        return parse_label_names(lines[0])
    return _checked(map(_name_and_description, lines))


def parse_label_names(given: Any) -> Descriptions:
    """From a list, a mapping of descriptions, either in JSON, or names with commas. This opens no file."""
    if isinstance(given, str):
        if not _JSON.match(given):
            return _checked(_name_and_description(part) for part in _COMMA.split(given) if part.strip())
        given = parse_json(given, "labels")
    if isinstance(given, Mapping):
        return _checked(given.items())
    if isinstance(given, Iterable) and not isinstance(given, bytes):
        return _checked((name, "") for name in given)
    raise InputError(f"labels must be a list of names, or a mapping of descriptions, not {given!r:.60}")


def in_words(name: str) -> str:
    """A name such as `lost_card`, as a model should read it."""
    return " ".join(name.replace("_", " ").split())


def _name_and_description(line: str) -> tuple[str, str]:
    name, *description = _BEFORE_DESCRIPTION.split(line.strip(), maxsplit=1)
    return name, "".join(description)


def _from_table(path: Any) -> list[tuple[str, str]]:
    """A column of names, and perhaps one of descriptions. Among more columns, a header must name them."""
    table = Reading().table(path)
    rows = [[cell_text(cell).strip() for cell in row.cells] for row in all_rows(table)]
    header = table.names or []
    if not header and (place := _header_row(rows)) is not None:
        header, rows = rows[place], rows[place + 1 :]
    columns = {i: cells for i, cells in enumerate(zip_longest(*rows, fillvalue="")) if any(cells)}

    def named(pattern: str) -> list[int]:
        return [i for i, name in enumerate(header) if names.matches(pattern, name)][:1]

    chosen = named(_HEADING) or [i for i in columns if i not in named(_DESCRIPTION)][:1]
    chosen += named(_DESCRIPTION) or [i for i in columns if i not in chosen]
    if len(chosen) > 2:
        raise InputError(
            f"{table.origin} has more than a label and its description: head those two columns so"
        )
    empty = [""] * len(rows)
    labels, descriptions, *_ = *(columns.get(i, empty) for i in chosen), empty, empty
    return list(zip(labels, descriptions, strict=True))


def _header_row(rows: list[list[str]]) -> int | None:
    """The first row, or one below a title. A label may itself be called `topic` or `description`."""
    for place, [first, *others] in enumerate(rows[: 1 + TITLE_ROWS]):
        if names.matches(_SURE_HEADING if place else _HEADING, first):
            return place
        if any(names.matches(f"{_SURE_HEADING}|{_DESCRIPTION}", cell) for cell in others):
            return place
        if names.matches(_DESCRIPTION, first) and any(names.matches(_HEADING, cell) for cell in others):
            return place
    return None


def _checked(labels: Iterable[tuple[Any, Any]]) -> Descriptions:
    found, keys = dict[str, str](), set[str]()
    for name, description in labels:
        if not isinstance(name, str) or not name.strip() or not isinstance(description, str | None):
            raise InputError(f"a label's name and its description must be text, not {name!r:.60}")
        name, description = composed(name).strip(), composed(description or "").strip()
        check_characters(name + description, "labels")
        if label_key(name) in keys:
            raise InputError(f"the label {name!r:.60} is given twice")
        if not any(map(str.isalpha, description or name)):
            raise InputError(
                f"the label {name!r:.60} has no words to go by: describe it, as in '{name:.60}: a complaint'"
            )
        keys.add(label_key(name))
        found[name] = description
    if not 2 <= len(found) <= MOST_LABELS:
        raise InputError(f"give 2 to {MOST_LABELS:,} labels, not {len(found):,}")
    return found
