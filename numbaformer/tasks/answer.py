"""Extractive question answering: where a passage's answer to a question starts, and where it ends."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from numbaformer import ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.data import cache, doubts, names
from numbaformer.data.labels import as_list
from numbaformer.data.layouts import squad
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.resolver import resolve
from numbaformer.data.roles import Role, Schema, Shape, as_text, as_texts, never
from numbaformer.data.several import each_table
from numbaformer.data.sources import Data, Reading, one_table
from numbaformer.data.table import Cell, CellError, stored_text
from numbaformer.errors import InputError
from numbaformer.inference.passes import Floats, by_sequence, encoder_pass, finite, log_probabilities
from numbaformer.inference.truncation import room, unknown_text, with_special_tokens
from numbaformer.inference.windows import MOST_CHARACTERS
from numbaformer.models import Tagger
from numbaformer.notices import Notice, warn_of, with_notices
from numbaformer.pretrained.family import Head, HubHead
from numbaformer.pretrained.heads import HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.tasks.base import (
    Corpus,
    Dataset,
    Encoded,
    Engine,
    Job,
    Prediction,
    Program,
    Task,
    Text,
    View,
    WebTask,
    stored_inputs,
    write_inputs,
)
from numbaformer.tasks.views import Pass
from numbaformer.text.pieces import shown
from numbaformer.text.places import Placed, places_of
from numbaformer.text.tokenizer import Located, Tokenizer
from numbaformer.training import hyperparameters
from numbaformer.training.examples import Examples
from numbaformer.training.paired import BY_ROW, ByRow

_OVERLAP = 128  # tokens that neighbouring windows share, so that any shorter answer lies whole in one
_CHARACTERS_AT_ONCE = 1_000_000  # of passages, whose windows are held together
_HAN = "\u3040-\u30ff\u3400-\u9fff"  # each is a word to the metrics

# For an export's README.
_PROGRAM = """\
def predict(pair):
    question, passage = (unicodedata.normalize("NFC", text) for text in pair)
    question = encode(question.strip())[:{longest_question}]
    tokens = tokenizer.encode(passage, add_special_tokens=False, **options)
    before, size = [{before}], {room} - len(question)
    best, null, start = (-np.inf, 0, 0), np.inf, 0
    while start < len(tokens.ids):  # a long passage is read in windows that overlap
        window = tokens.ids[start : start + size]
        ids = [*before, *window{after}]
        logits = run_ids(ids, [0] * {second} + [1] * (len(ids) - {second}))
        null = min(null, logits[0].sum())
        starts, ends = logits[len(before) : len(before) + len(window)].T
        for i in range(len(window)):
            j = i + int(ends[i : i + {longest_answer}].argmax())
            if starts[i] + ends[j] > best[0]:
                best = starts[i] + ends[j], tokens.offsets[start + i][0], tokens.offsets[start + j][1]
        if start + size >= len(tokens.ids):
            break
        start += size - min({overlap}, size // 2)
    return {answer}
"""

Question = tuple[str, str, list[str], int, int]
"""The question, its passage, its right answers, where the first of them starts, and the line."""


class Window(NamedTuple):
    """A question with as much of its passage as the model reads at once."""

    ids: list[int]
    first: int  # the place of the passage's first token among them
    offsets: list[tuple[int, int]]  # of the passage's tokens, in characters


class Span(NamedTuple):
    score: float  # the sum of its start's logit and its end's
    confidence: float
    start: int = 0
    end: int = 0


def _as_passage(cell: Cell) -> str:
    """Offsets count its white space too."""
    return cell if isinstance(cell, str) else as_text(cell)


def _as_start(cell: Cell) -> int | None:
    """Of several offsets, the first answer's."""
    items = as_list(cell)
    first = str(cell).strip() if items is None else next(iter(items), None)
    if first in (None, "", -1, "-1"):
        return None
    if not re.fullmatch(r"\d{1,9}(\.0)?", str(first)):
        raise CellError(f"{first!r:.40}", ", which is no offset")
    return int(float(str(first)))


_QUESTION = Role("question", (names.PROMPT,))
_PASSAGE = Role("passage", (f"{names.CONTEXT}|paragraph|段落|文章", "text"), _as_passage)
_ANSWER = Role("answer", ("answer", f"{names.ANSWER}|answer text"), as_texts)
_START = Role("start", ("(answer )?start",), _as_start, suits=never)
_SCHEMA = Schema(
    [Shape((_QUESTION, _PASSAGE, _ANSWER, *start), doubts.OF_LABELS) for start in ((), (_START,))],
    "QUESTION,PASSAGE,ANSWER or QUESTION,PASSAGE,ANSWER,START",
    (squad.ARTICLES, squad.SPANS),
)
_INPUTS = Schema([Shape((_QUESTION, _PASSAGE), takes_first=True)], "QUESTION,PASSAGE", [squad.ARTICLES])


class SpanLoss:
    """A softmax over each window's positions for the answer's start, and another for its end."""

    def __call__(
        self, model: Any, run: Run, inputs: Sequences, targets: Any, label_smoothing: float, total: int | None
    ) -> Loss:
        if label_smoothing:
            raise InputError("label_smoothing does not apply to the positions of an answer")
        return ops.position_cross_entropy(model(run.inputs(inputs)), targets, total=total)

    def count_targets(self, inputs: Sequences, targets: Any) -> int:
        return 2 * len(inputs)


@dataclass(frozen=True)
class Answer(Task):
    """A window that holds no answer points at its first token, which is a special one."""

    name, model_class, has_long_rows = "answer", Tagger, True
    hub_head = HubHead("answer", "QUESTION_ANS", Head("ForQuestionAnswering", {"head": "qa_outputs"}))
    view = View("answer", "Question", "Passage")
    out_columns = "prediction", "confidence", "start", "end"

    longest_answer: int = 30  # tokens
    no_answer: bool = False  # whether it has learned that a passage may hold none

    @classmethod
    def tuning_epochs(cls, rows: int) -> int:
        return min(3, hyperparameters.tuning_epochs(rows))

    @classmethod
    def read(cls, job: Job) -> Corpus:
        parts = job.loader.split(lambda data, report: _read(data, job.loader.reading, report), "questions")
        return Corpus(parts, lambda: (text for row in parts["training"] for text in row[:2]), {}, "questions")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task, earlier = cls(tokenizer, job.max_length), job.base and job.base.task
        if isinstance(earlier, Answer):
            task = replace(task, longest_answer=earlier.longest_answer, no_answer=earlier.no_answer)
        for role, questions in corpus.parts.items():
            for block in _by_size(questions):
                task._write(block, writer, role)
            if not writer.count(role):
                raise InputError(f"the model's vocabulary has no token for any passage of the {role} data")
        # F1 is measured on the questions themselves, as `evaluate` measures it.
        kept = json.dumps(list(corpus.parts["validation"]))
        writer.append("questions", np.frombuffer(kept.encode(), np.uint8))

        if unanswered := sum(not answers for _, _, answers, _, _ in corpus.parts["training"]):
            job.loader.notes.append(
                f"{unanswered:,} question(s) have no answer, so the model learns to give none."
            )
        starts, ends = writer.arrays()["training spans"].reshape(-1, 2).T
        longest = max(task.longest_answer, int((ends - starts).max()) + 1)
        return replace(task, longest_answer=longest, no_answer=task.no_answer or unanswered > 0)

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        train, questions = _examples(arrays, "training"), json.loads(arrays["questions"].tobytes())
        spans = arrays["training spans"].reshape(-1, 2)
        first = int(spans.any(1).argmax())
        ids, (start, end) = train.inputs[first], spans[first]
        return Dataset(
            train,
            _examples(arrays, "validation"),
            f"{len(train):,} windows of passages",
            f"{shown(self.tokenizer, ids)} → {shown(self.tokenizer, ids[start : end + 1])}",
            lambda engine: ("f1", _scores(questions, self._answer(engine, questions, self.no_answer))["f1"]),
            SpanLoss(),
        )

    @property
    def label_names(self) -> list[str]:
        return ["start", "end"]

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        return (2,)

    @property
    def inputs(self) -> Schema:
        return _INPUTS

    def encode(self, example: Text) -> Encoded:
        return self.encode_texts(_as_pair(example, 1))

    def predict(
        self, engine: Engine, texts: Sequence[Any], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        """With the option `no_answer`, the prediction is empty if that scores higher than any span."""
        self.check_options(options, "no_answer")
        if not isinstance(no_answer := options.get("no_answer", self.no_answer), bool):
            raise InputError(f"no_answer must be true or false, not {no_answer!r:.40}")
        return self._answer(engine, list(map(_as_pair, texts, lines)), no_answer)

    def passes(self, engine: Engine, texts: Sequence[str], answer: str | None) -> list[Pass]:
        """One for each window."""
        if len(texts) != 2:
            return super().passes(engine, texts, answer)
        [whole], [windows] = super().passes(engine, texts, answer), self._windows([texts])[0]
        passes = []
        for ids, first, offsets in windows:
            asked = [place if place and place.text == 0 else None for place in whole.source.places[:first]]
            places = asked + places_of(offsets, 1)
            passes.append(Pass(Placed(ids, places + [None] * (len(ids) - len(places)))))
        return passes

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        report = LoadReport(data, "evaluation")
        questions = list(_read(data, reading, report))
        report.warn()
        lines = [question[-1] for question in questions]
        found = self.predict(engine, [question[:2] for question in questions], lines, **options)
        warn_of(found, lines, "the evaluation data")
        return _scores(questions, found)

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any]:
        """A published checkpoint does not say whether it learned to give no answer."""
        files.settings.require("num_labels", 2)
        return {
            "max_length": files.max_length,
            "longest_answer": files.settings.get("_longest_answer", cls.longest_answer),
            "no_answer": files.settings.get("_no_answer", False),
        }

    def hub_settings(self) -> HubSettings:
        return HubSettings(learned={"_longest_answer": self.longest_answer, "_no_answer": self.no_answer})

    def client_program(self) -> Program:
        question, passage = -1, -2  # which stand for their ids
        ids, _, second = self.tokenizer.add_special_tokens([question], [passage])
        first = ids.index(passage)
        found = "passage[best[1] : best[2]].strip()"
        source = _PROGRAM.format(
            longest_question=room(self, 2) // 2,
            room=room(self, 2),
            before=", ".join("*question" if each == question else str(each) for each in ids[:first]),
            after="".join(f", {each}" for each in ids[first + 1 :]),
            second=f"(len(question) + {second - 1})",
            longest_answer=self.longest_answer,
            overlap=_OVERLAP,
            answer=f'"" if null > best[0] else {found}' if self.no_answer else found,
        )
        return Program(source, ["unicodedata"], tokenizers='"tokenizers<1"')  # 1.0 gives no offsets

    def web_task(self) -> WebTask:
        settings = {"longest_answer": self.longest_answer, "no_answer": self.no_answer, "overlap": _OVERLAP}
        return WebTask("answer", settings)

    def _windows(self, pairs: Sequence[Sequence[Any]]) -> tuple[list[list[Window]], list[list[Notice]]]:
        """For each question and passage, its windows and its notices."""
        asked = self.tokenizer.encode_batch([pair[0] for pair in pairs], special_tokens=False)
        distinct = list(dict.fromkeys(pair[1] for pair in pairs))  # several questions share a passage
        passages = dict(zip(distinct, self.tokenizer.encode_with_offsets(distinct), strict=True))
        unknown_passages = unknown_text(self, distinct, [each.ids for each in passages.values()], "passage")
        noticed = dict(zip(distinct, unknown_passages, strict=True))
        notices = unknown_text(self, [pair[0] for pair in pairs], asked, "question")

        windows, longest = [], room(self, 2) // 2
        for pair, question, own in zip(pairs, asked, notices, strict=True):
            own += noticed[pair[1]]
            if len(question) > longest:
                own.append({"code": "truncated", "message": f"The question was cut to {longest} tokens."})
            windows.append(list(self._slide(question[:longest], passages[pair[1]])))
        return windows, notices

    def _slide(self, question: list[int], passage: Located) -> Iterator[Window]:
        size = room(self, 2) - len(question)
        first = self.tokenizer.add_special_tokens(question, [-1])[0].index(-1)
        overlap = min(_OVERLAP, size // 2)
        for start in range(0, len(passage.ids), size - overlap):
            part = slice(start, start + size)
            ids = with_special_tokens(self, [question, passage.ids[part]])
            yield Window(ids, first, passage.offsets[part])
            if part.stop >= len(passage.ids):
                return

    def _write(self, questions: list[Question], writer: cache.Writer, role: str) -> None:
        sequences, spans = [], []
        for (_, _, answers, start, _), windows in zip(questions, self._windows(questions)[0], strict=True):
            for window in windows:
                sequences.append(window.ids)
                spans.append(_positions(window, start, start + len(answers[0])) if answers else (0, 0))
        if sequences:
            write_inputs(writer, role, sequences, self.tokenizer.vocab_size)
            writer.append(f"{role} spans", np.array(spans, np.int32))

    def _answer(self, engine: Engine, pairs: Sequence[Sequence[Any]], no_answer: bool) -> list[Prediction]:
        def run(_: list[int], batch: list[Any]) -> list[Floats]:
            return by_sequence(finite(engine.logits(batch)), list(map(len, batch)))

        predictions = []
        for block in _by_size(pairs):
            windows, notices = self._windows(block)
            logits = iter(encoder_pass(engine, [each.ids for own in windows for each in own], run))
            for pair, own, noticed in zip(block, windows, notices, strict=True):
                span = self._best_span([(window, next(logits)) for window in own], no_answer)
                found = {"prediction": pair[1][span.start : span.end], "confidence": span.confidence}
                predictions.append(with_notices({**found, "start": span.start, "end": span.end}, noticed))
        return predictions

    def _best_span(self, read: list[tuple[Window, Floats]], no_answer: bool) -> Span:
        """Of all the windows. No answer wins only if even the window that is least sure of it prefers it."""
        if not read:
            return Span(0.0, 0.0)
        spans, nulls = [], []
        for window, logits in read:
            starts, ends = logits[window.first : window.first + len(window.offsets)].T
            # `scores[i, n]` is that of the span from token i to token i + n.
            padded = np.pad(ends, (0, self.longest_answer - 1), constant_values=-np.inf)
            scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, self.longest_answer)
            first, more = divmod(int(scores.argmax()), self.longest_answer)
            last = first + more

            # The probabilities are among the first token and the passage's.
            of_starts, of_ends = np.exp(log_probabilities(np.c_[logits[0], [starts, ends]]))
            confidence = float(of_starts[1 + first] * of_ends[1 + last])
            characters = window.offsets[first][0], window.offsets[last][1]
            spans.append(Span(float(scores[first, more]), confidence, *characters))
            nulls.append(Span(float(logits[0].sum()), float(of_starts[0] * of_ends[0])))
        best, null = max(spans, key=lambda span: span.score), min(nulls)
        return null if no_answer and null.score > best.score else best


@each_table
def _read(data: Data, reading: Reading, report: LoadReport) -> Iterator[Question]:
    resolved, kept = resolve(one_table(data, reading), _SCHEMA, reading, report), 0
    passage_index = resolved.binding.columns["passage"][0].index
    for row, (question, passage, answers, *given) in resolved.rows:
        report.rows += 1
        if not question or not passage.strip():
            report.left_out[f"there is no {'passage' if question else 'question'}"].append(row.number)
            continue
        offset = given[0] if given else None
        if answers and offset is not None:
            stored = stored_text(resolved.table, row, passage_index, passage)
            if stored[offset:].lstrip().startswith(answers[0]):
                passage = stored
        try:
            _check_length(question, passage)
            start = _locate(answers[0], passage, offset) if answers else 0
        except CellError as error:
            cause = CellError(f"the question {question!r:.60}, with {error}")
            raise cause.at(row, resolved.table.origin) from None
        kept += 1
        yield question, passage, answers, start, row.number
    if not kept:
        raise InputError(f"no row of the {report.role} data has a question and a passage")


def _locate(answer: str, passage: str, start: int | None) -> int:
    """Where the answer starts. With no offset, that is where it first stands, as whole words if it can."""
    if start is None:
        whole_words = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", passage)
        if (start := whole_words.start() if whole_words else passage.find(answer)) < 0:
            raise CellError(f"the answer {answer!r:.60}, which is not in its passage")
        return start
    start = len(passage) - len(passage[start:].lstrip())  # the answer has lost any white space before it
    if (found := passage[start : start + len(answer)]) != answer:
        raise CellError(f"the answer {answer!r:.60} at {start}, where its passage has {found!r:.60}")
    return start


def _as_pair(text: Any, line: int) -> tuple[str, str]:
    """On a line, a tab ends the question. A blank one has nothing to answer."""
    pair = text.split("\t", 1) if isinstance(text, str) else text
    if not "".join(pair).strip():
        return "", ""
    if len(pair) != 2:
        raise InputError(f"line {line} is not a question and a passage, with a tab between them")
    if not pair[0].strip():
        raise InputError(f"line {line} has a passage but no question")
    try:
        _check_length(*pair)
    except CellError as error:
        raise InputError(f"line {line} has {error}") from None
    return pair[0].strip(), pair[1]


def _check_length(*texts: str) -> None:
    if (longest := max(map(len, texts))) > MOST_CHARACTERS:
        raise CellError(f"a text of {longest:,} characters, which is over the limit of {MOST_CHARACTERS:,}")


def _by_size(rows: Iterable[Any]) -> Iterator[list[Any]]:
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += len(row[0]) + len(row[1])
        if size >= _CHARACTERS_AT_ONCE:
            yield block
            block, size = [], 0
    if block:
        yield block


def _positions(window: Window, start: int, end: int) -> tuple[int, int]:
    """The places of the first and the last token of these characters, or 0 and 0 unless all are there."""
    inside = [i for i, (first, stop) in enumerate(window.offsets) if stop > start and first < end]
    if not inside or window.offsets[0][0] > start or window.offsets[-1][1] < end:
        return 0, 0
    return window.first + inside[0], window.first + inside[-1]


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    inputs = stored_inputs(arrays, role)
    targets = Packed(arrays[f"{role} spans"], 2 * np.arange(1, len(inputs) + 1))
    return Examples(inputs, targets, np.full(len(inputs), 2), inputs.lengths())


def _scores(questions: Sequence[Sequence[Any]], found: Sequence[Prediction]) -> dict[str, Any]:
    """SQuAD's: each question counts with the right answer that suits the prediction best."""
    exact, f1 = [], []
    for question, each in zip(questions, found, strict=True):
        given, answers = _words(each["prediction"]), list(map(_words, question[2] or [""]))
        exact.append(given in answers)
        f1.append(max(_f1(given, answer) for answer in answers))
    return {
        "exact_match": 100 * float(np.mean(exact)),
        "f1": 100 * float(np.mean(f1)),
        BY_ROW: ByRow.mean("f1", np.array(f1)),
    }


def _words(text: str) -> list[str]:
    """In lower case, without punctuation or English articles."""
    has_han = re.search(f"[{_HAN}]", text)
    kept = [
        character
        for character in unicodedata.normalize("NFC", text).lower()
        if character not in string.punctuation and not (has_han and unicodedata.category(character)[0] == "P")
    ]
    return re.findall(rf"[{_HAN}]|[^\s{_HAN}]+", re.sub(r"\b(a|an|the)\b", " ", "".join(kept)))


def _f1(given: list[str], wanted: list[str]) -> float:
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))
