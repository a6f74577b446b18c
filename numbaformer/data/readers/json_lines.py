"""JSON Lines: one object or array a line."""

import json
from contextlib import suppress

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, cell_text, tabulate
from numbaformer.errors import InputError
from numbaformer.files import parse_json

SUFFIXES = (".jsonl", ".ndjson", ".json")


def json_text(cell: object) -> str:
    return json.dumps(cell) if isinstance(cell, bool) else cell_text(cell)


def recognises(source: Source) -> bool:
    """A first line that is a whole record, with more to follow. In doubt, the extension decides."""
    first, *others = source.opening or [""]
    if others and first.lstrip().startswith(("{", "[")):
        with suppress(InputError):
            return isinstance(parse_json(first, ""), dict) or source.suffix in SUFFIXES
    return source.suffix in SUFFIXES[:2] and first.strip() != "[" and not first.lstrip().startswith("[{")


def read(source: Source) -> Table:
    filled = ((number, line) for number, line in source.lines() if line.strip())
    records = ((number, parse_json(line, f"line {number} of {source.name}")) for number, line in filled)
    return tabulate(source.name, records, json_text)


FORMAT = Format(SUFFIXES, read, recognises)
