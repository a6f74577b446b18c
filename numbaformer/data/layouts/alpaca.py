"""Instruction records, as Alpaca and Dolly have them: the prompt is the instruction, and then its input."""

from collections.abc import Iterable
from typing import Any

from numbaformer.data import names
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Record, cell_text

_NO_HISTORY = "a history that is no list of pairs"


def _parts(keys: Iterable[str]) -> list[str]:
    """The fields of the prompt, in order."""
    keys = list(keys)
    prompts = [key for key in keys if names.matches(names.PROMPT, key)]
    prompts = ["instruction"] if "instruction" in prompts else prompts
    return [] if prompts[1:] else prompts + [key for key in ("input", "context") if key in keys]


def _recognise(columns: Columns) -> set[str] | None:
    parts = _parts(columns)
    if any(columns[key].lists and columns[key].holds_structures for key in parts):
        return None
    read = set(parts[1:])
    if {"text", "output"} <= columns.keys() and parts:  # the whole example again, in a template
        both = zip(columns["output"].cells, columns["text"].cells, strict=True)
        read |= {"text"} if all(cell_text(output).strip() in text for output, text in both) else set()
    return read or None


def _parts_of(record: Record) -> list[str]:
    """A record has the table's blank columns too. If its row is cut short, it may have no part at all."""
    return _parts(record) or _parts(key for key, cell in record.items() if cell)


def _join(record: Record) -> list[Record]:
    if not (parts := _parts_of(record)):
        return [record]
    texts = (cell_text(record[key]).strip() for key in parts)
    return [{**record, parts[0]: "\n\n".join(filter(None, texts))}]


def _recognise_history(columns: Columns) -> set[str] | None:
    return {"history"} if "history" in columns and _parts(columns) else None


def _with_history(record: Record) -> list[Record]:
    """Earlier exchanges, as LLaMA-Factory writes them, are learned too."""
    if not (parts := _parts_of(record)):
        return [record]
    if (history := as_list(record.get("history") or [])) is None:
        raise CellError(_NO_HISTORY)
    turns: list[Any] = []
    for exchange in history:
        match exchange:
            case [str(prompt), str(answer)]:
                turns.append({"role": "user", "content": prompt})
                turns.append({"role": "assistant", "content": answer, "weight": 1})
            case {"role": _}:
                turns.append(exchange)
            case _:
                raise CellError(_NO_HISTORY)
    turns.append({"role": "user", "content": cell_text(record[parts[0]]).strip()})
    return [{**record, parts[0]: turns}]


INSTRUCTIONS = ToolLayout("instructions with inputs", _recognise, _join, is_optional=True)
HISTORY = ToolLayout("earlier turns", _recognise_history, _with_history, is_optional=True)
