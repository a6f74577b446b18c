"""One JSON document: an array of records, alone or inside an object, or pandas' columns."""

import json
from typing import Any

from numbaformer.data.readers import json_lines
from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError
from numbaformer.files import parse_json


def recognises(source: Source) -> bool:
    return source.suffix in json_lines.SUFFIXES and not json_lines.recognises(source)


def read(source: Source) -> Table:
    blocks, size = list[str](), 0
    for block in source.text():
        source.check_whole(size := size + len(block), "save it as JSON Lines, with one record a line")
        blocks.append(block)
    text = "".join(blocks)
    try:
        rows = _rows(parse_json(text, source.name), source.name)
    except InputError as error:
        cause = error.__context__
        if not isinstance(cause, json.JSONDecodeError) or cause.msg != "Extra data":
            raise
        # JSON Lines, whose first record is too long for its end to have been seen
        lines = enumerate(text.split("\n"), 1)
        rows = [parse_json(line, f"line {number} of {source.name}") for number, line in lines if line.strip()]
    records = ({"text": row} if isinstance(row, str) else row for row in rows)
    return tabulate(source.name, enumerate(records, 1), json_lines.json_text)


def _rows(document: Any, origin: str) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(names := document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(names, row, strict=False)) for row in document["data"] if isinstance(row, list)]
    if all(isinstance(value, dict) for value in values):
        if values and all(str(key).isdecimal() for key in values[0]):  # {column: {row: cell}}
            return [{name: cells.get(row) for name, cells in document.items()} for row in values[0]]
        return values  # {row: {column: cell}}
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if len(tables) > 1:
        raise InputError(f"{origin} has several tables ({', '.join(tables):.200}): save one by itself")
    if tables:
        return lists[tables[0]]
    if len(lists) == len(document) and len(set(map(len, values))) == 1:  # {column: [cells]}
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]


FORMAT = Format(json_lines.SUFFIXES, read, recognises)
