"""Label Studio's exports: the default JSON, whose annotations are nested, and the flat JSON-MIN and CSV."""

import json
from contextlib import suppress
from typing import Any

from numbaformer.data.layouts import Columns, LeftOut, ToolLayout
from numbaformer.data.names import folded
from numbaformer.data.table import Cell, CellError, Record, cell_text

# What a task holds beside its `data` is the tool's own bookkeeping.
_OWN = "annotations", "drafts", "predictions", "file_upload", "project", "updated_by", "comment_authors"
_COUNTS = "total_annotations", "cancelled_annotations", "total_predictions"


def _recognise_nested(columns: Columns) -> set[str] | None:
    lists = columns["annotations"].lists if "annotations" in columns else []
    is_nested = bool(lists) and all(
        isinstance(each, dict) and "result" in each for own in lists for each in own
    )
    return columns.keys() & {*_OWN, *_COUNTS} if is_nested else None


def _flatten(record: Record) -> list[Record]:
    """Each control of the labelling page becomes a column."""
    annotations: Any = record.get("annotations") or []
    try:
        done = [each for each in annotations if not each.get("was_cancelled")]
        results = [_fields(each["result"]) for each in [a for a in done if a.get("ground_truth")] or done]
    except (AttributeError, LookupError, TypeError):
        raise CellError("annotations that are not as Label Studio writes them") from None
    if not results:
        raise LeftOut("it has not been annotated")
    if any(each != results[0] for each in results):
        raise LeftOut("its annotations disagree")
    return [record | results[0]]


def _fields(results: list[dict[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    for result in results:
        if result["type"] == "relation":  # between two spans, which a tagger does not learn
            continue
        name, value = folded(result["from_name"]), result["value"]
        if "start" in value and "labels" in value:
            fields[name] = sorted([*fields.get(name, []), value], key=lambda span: span["start"])
        elif "start" not in value:
            given = value["text" if result["type"] == "textarea" else result["type"]]
            fields[name] = given if isinstance(given, list) else cell_text(given)
    return fields


def _choices(cell: Cell) -> Cell:
    """One choice is written as its text, and several as an object."""
    if isinstance(cell, str) and cell.startswith('{"choices"'):
        with suppress(ValueError):
            cell = json.loads(cell)
    return cell["choices"] if isinstance(cell, dict) and list(cell) == ["choices"] else cell


def _recognise_flat(columns: Columns) -> set[str] | None:
    has_choices = any(_choices(cell) is not cell for column in columns.values() for cell in column.filled)
    if not has_choices and not {"annotation_id", "lead_time"} <= columns.keys():
        return None
    return columns.keys() & {"choices", "lead_time"}


def _with_choices(record: Record) -> list[Record]:
    if record.get("annotation_id") == "":
        raise LeftOut("it has not been annotated")
    return [{key: _choices(cell) for key, cell in record.items()}]


NESTED = ToolLayout("Label Studio", _recognise_nested, _flatten)
FLAT = ToolLayout("Label Studio", _recognise_flat, _with_choices)
LAYOUTS = NESTED, FLAT
