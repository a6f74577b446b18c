"""Prodigy's records. Each has an `answer`, which says whether the annotator accepted it."""

from numbaformer.data.labels import as_list, label_key
from numbaformer.data.layouts import Columns, LeftOut, ToolLayout
from numbaformer.data.table import CellError, Record, cell_text

_ANSWERS = {"accept", "reject", "ignore"}


def _recognise(columns: Columns) -> set[str] | None:
    if "answer" not in columns or not columns["answer"].values <= _ANSWERS:
        return None
    if not any(key != "answer" and not column.is_id and key != "text" for key, column in columns.items()):
        return None  # then the answer is all that there is to learn
    own = {"answer", "accept", "options", "config", "score", "priority", "flagged"}
    if "tokens" in columns and columns["tokens"].texts[0].startswith("[{"):
        own.add("tokens")
    return columns.keys() & own


def _if_accepted(record: Record) -> list[Record]:
    answer = label_key(cell_text(record.get("answer")))
    if answer not in {*_ANSWERS, ""}:
        raise CellError(f"the answer {answer!r:.40}, not accept, reject or ignore")
    if answer != "accept":
        raise LeftOut(f"its answer is {answer or 'missing'}")
    chosen = as_list(record.get("accept"))  # among the options that were shown
    return [record if chosen is None else {**record, "label": chosen}]


LAYOUT = ToolLayout("Prodigy", _recognise, _if_accepted)
