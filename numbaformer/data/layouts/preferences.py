"""Data for aligning a model, as TRL and LLaMA-Factory have it. Only the preferred answers are learned."""

from numbaformer.data import names
from numbaformer.data.columns import FLAGS
from numbaformer.data.labels import label_key
from numbaformer.data.layouts import Columns, LeftOut, ToolLayout
from numbaformer.data.table import CellError, Record, cell_text

_ANSWERS = f"{names.ANSWER}|{names.TARGET}|summary"
_THUMBS = "label", "kto_tag"


def _recognise_pairs(columns: Columns) -> set[str] | None:
    chosen = [key for key, column in columns.items() if column.is_called(names.CHOSEN)]
    rejected = {key for key, column in columns.items() if "rejected" in key and not column.parent}
    if len(chosen) != 1 or not rejected or columns[chosen[0]].holds_flags or columns[chosen[0]].holds_numbers:
        return None
    about_chosen = {key for key in columns if "chosen" in key and chosen[0] not in (key, columns[key].parent)}
    copies = {key for key, column in columns.items() if column.cells == columns[chosen[0]].cells}
    return (rejected | about_chosen | copies) - {chosen[0]}


def _recognise_thumbs(columns: Columns) -> set[str] | None:
    """Beside one text, a label is what the model should write, and no judgment."""
    found = {key for key in _THUMBS if key in columns and columns[key].holds_flags}
    others = [column for key, column in columns.items() if key not in found and not column.is_id]
    has_answers = any(column.holds_turns or column.is_called(_ANSWERS) for column in others)
    return found if found and has_answers else None


def _if_liked(record: Record) -> list[Record]:
    for key in (key for key in _THUMBS if key in record):
        thumb = label_key(cell_text(record[key]))
        if thumb not in FLAGS:
            raise CellError(f"{record[key]!r:.40} in the column {key}, not true or false")
        if not FLAGS[thumb]:
            raise LeftOut(f"its {key} is {'false' if thumb else 'missing'}")
    return [record]


PAIRS = ToolLayout("chosen and rejected answers", _recognise_pairs, lambda record: [record])
THUMBS = ToolLayout("answers marked true or false", _recognise_thumbs, _if_liked)
