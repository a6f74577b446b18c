"""doccano's exports: `id`, `text`, `label` and `Comments`. In a CSV file, `#` joins a text's labels."""

from collections import Counter

from numbaformer.data.labels import as_list
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import Record


def _is_export(columns: Columns) -> bool:
    """`Comments` is usually blank, so it is not looked for."""
    return {"id", "label"} <= columns.keys() and bool({"text", "data"} & columns.keys())


def _recognise_joined(columns: Columns) -> set[str] | None:
    """Each part of some cell is a label in another cell too, which `C#` and `bug#12` are not."""
    if not _is_export(columns) or columns["label"].holds_structures:
        return None
    cells = [value.split("#") for value in columns["label"].values]
    uses = Counter(part for parts in cells for part in set(parts) if part)
    return set() if any(parts[1:] and all(uses[part] > 1 for part in parts) for parts in cells) else None


def _split(record: Record) -> list[Record]:
    parts = str(record.get("label", "")).split("#")
    return [{**record, "label": parts} if all(parts) else record]


def _recognise_answers(columns: Columns) -> set[str] | None:
    lists = columns["label"].lists if _is_export(columns) else []
    return set() if lists and all(isinstance(item, str) for items in lists for item in items) else None


def _each_answer(record: Record) -> list[Record]:
    return [{**record, "label": answer} for answer in as_list(record.get("label")) or [""]]


LABELS = ToolLayout("doccano", _recognise_joined, _split)
ANSWERS = ToolLayout("doccano", _recognise_answers, _each_answer)
