"""SQuAD: its own JSON of articles, and flat rows whose `answers` have a `text` and an `answer_start`."""

from typing import Any

from numbaformer.data.columns import FLAGS
from numbaformer.data.labels import as_list, label_key
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Record, cell_text


def _recognise_rows(columns: Columns) -> set[str] | None:
    return set() if "answer_start" in columns and columns["answer_start"].parent == "answers" else None


def _first_answer(record: Record) -> list[Record]:
    answers = record.get("answers")
    return [{**record, "answers": answers.get("text", [])[:1] if isinstance(answers, dict) else ""}]


def _recognise_spans(columns: Columns) -> set[str] | None:
    """The answers are one object of two lists, as in Hugging Face's rows, or a list of objects."""
    lists = columns["answers"].lists if "answers" in columns else []
    has_objects = any(isinstance(answer, dict) and "text" in answer for own in lists for answer in own)
    if _recognise_rows(columns) is None and not has_objects:
        return None
    return columns.keys() & {"answers", "is_impossible"}


def _with_spans(record: Record) -> list[Record]:
    is_impossible = FLAGS.get(label_key(cell_text(record.get("is_impossible"))))
    answers = [] if is_impossible else record.get("answers")
    if isinstance(answers, dict):
        return [{**record, "answer": answers.get("text", []), "start": answers.get("answer_start", [])}]
    return [{**record, **_spans(as_list(answers) or [])}]


def _spans(answers: list[Any]) -> Record:
    if not all(isinstance(answer, dict) and "text" in answer for answer in answers):
        raise CellError("an answer that is not an object with a text")
    return {
        "answer": [answer["text"] for answer in answers],
        "start": [answer.get("answer_start") for answer in answers],
    }


def _recognise_articles(columns: Columns) -> set[str] | None:
    lists = columns["paragraphs"].lists if "paragraphs" in columns else []
    paragraphs = [paragraph for article in lists for paragraph in article]
    has_questions = any(isinstance(paragraph, dict) and "qas" in paragraph for paragraph in paragraphs)
    return {"paragraphs"} if has_questions else None


def _each_question(article: Record) -> list[Record]:
    paragraphs: Any = article.get("paragraphs") or []
    try:
        return [
            _question(asked, paragraph["context"]) for paragraph in paragraphs for asked in paragraph["qas"]
        ]
    except (AttributeError, LookupError, TypeError):
        raise CellError("paragraphs that are not as SQuAD's, each with a context and its qas") from None


def _question(asked: dict[str, Any], passage: str) -> Record:
    answers = [] if asked.get("is_impossible") else asked.get("answers", [])
    return {"question": asked["question"], "context": passage, **_spans(answers)}


ANSWERS = ToolLayout("SQuAD", _recognise_rows, _first_answer)  # for a model that writes its answer
SPANS = ToolLayout("SQuAD", _recognise_spans, _with_spans)
ARTICLES = ToolLayout("SQuAD", _recognise_articles, _each_question)
