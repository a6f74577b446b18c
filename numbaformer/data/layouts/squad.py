"""SQuAD's answers, as Hugging Face's datasets store them: `{"text": [...], "answer_start": [...]}`."""

from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import Record


def _recognise(columns: Columns) -> set[str] | None:
    return set() if "answer_start" in columns and columns["answer_start"].parent == "answers" else None


def _first_answer(record: Record) -> list[Record]:
    answers = record.get("answers")
    return [{**record, "answers": answers.get("text", [])[:1] if isinstance(answers, dict) else ""}]


ANSWERS = ToolLayout("SQuAD", _recognise, _first_answer)
