"""SQuAD: its own JSON of articles, and Hugging Face's rows with `{"text": [...], "answer_start": [...]}`."""

from typing import Any

from numbaformer.data.columns import FLAGS
from numbaformer.data.labels import label_key
from numbaformer.data.layouts import Columns, ToolLayout
from numbaformer.data.table import CellError, Record, cell_text


def _recognise_rows(columns: Columns) -> set[str] | None:
    return set() if "answer_start" in columns and columns["answer_start"].parent == "answers" else None


def _first_answer(record: Record) -> list[Record]:
    answers = record.get("answers")
    return [{**record, "answers": answers.get("text", [])[:1] if isinstance(answers, dict) else ""}]


def _recognise_spans(columns: Columns) -> set[str] | None:
    return None if _recognise_rows(columns) is None else columns.keys() & {"answers", "is_impossible"}


def _with_spans(record: Record) -> list[Record]:
    answers = record.get("answers")
    if not isinstance(answers, dict) or FLAGS.get(label_key(cell_text(record.get("is_impossible")))):
        answers = {}
    return [{**record, "answer": answers.get("text", []), "start": answers.get("answer_start", [])}]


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
    return {
        "question": asked["question"],
        "context": passage,
        "answer": [answer["text"] for answer in answers],
        "start": [answer.get("answer_start") for answer in answers],
    }


ANSWERS = ToolLayout("SQuAD", _recognise_rows, _first_answer)  # for a model that writes its answer
SPANS = ToolLayout("SQuAD", _recognise_spans, _with_spans)
ARTICLES = ToolLayout("SQuAD", _recognise_articles, _each_question)
