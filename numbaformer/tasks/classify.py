"""Classification of a text, such as by its sentiment, or of the relation between two."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from numbaformer.core.layout import Paired, pack
from numbaformer.data import cache
from numbaformer.data.labelled import Labelled, read_labelled
from numbaformer.data.labels import Labels, check_classes, choose_labels, find_gaps, is_gap, label_key
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.models import Classifier
from numbaformer.tasks.base import (
    Corpus,
    Dataset,
    Engine,
    Job,
    Prediction,
    Task,
    Text,
    in_batches,
    log_softmax,
)
from numbaformer.tasks.metrics import label_scores
from numbaformer.tasks.truncation import cut_to_fit, encode_rows, truncation
from numbaformer.text.packing import Packer
from numbaformer.text.pieces import shown
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.examples import Examples

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192  # in evaluation


@dataclass(frozen=True)
class Classify(Task):
    name, model_class, can_balance = "classify", Classifier, True
    labels: list[str]
    pairs: bool | None = None  # a checkpoint does not say

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader, names = job.loader, list[str]()

        def rows_of(data: Data, report: LoadReport) -> Iterator[tuple[tuple[str, ...], int, int]]:
            rows = loader.spool(_complete(read_labelled(data, loader.reading, report, names), report))
            counts = Counter(spelling for _, spelling, _ in rows)
            gaps = set[str]() if names else _settle_labels(job, counts, report, names)
            return _with_known_labels(rows, counts, Labels(names), gaps, report)

        parts = loader.split(rows_of, "rows")
        found = {"labels": names, "pairs": len(next(iter(parts["training"]))[0]) == 2}
        return Corpus(parts, lambda: (text for row in parts["training"] for text in row[0]), found, "rows")

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        task, packer = cls(tokenizer, job.max_length, **corpus.fields), Packer(tokenizer)
        for role, rows in corpus.parts.items():
            cut_lines = []
            for block in rows.blocks():
                texts, labels, lines = zip(*block, strict=True)
                task._check_count(len(texts[0]), role)
                sequences, cut = cut_to_fit(task, texts, packer.encode)
                cut_lines += [lines[i] for i in cut]
                seconds = [getattr(ids, "second", 0) for ids in sequences]
                writer.append_sequences(role, *pack(sequences), tokenizer.vocab_size)
                writer.append(f"{role} labels", np.array(labels, np.int32))
                writer.append(f"{role} seconds", np.array(seconds, np.int32))
            job.loader.warnings += [truncation(task, cut_lines, role)] if cut_lines else []
        return task

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        labels, balance = self.labels, job.settings.balance
        train, valid = _examples(arrays, "training"), _examples(arrays, "validation")
        counts = np.bincount(arrays["training labels"], minlength=len(labels)).clip(1)
        if not balance and counts.max() > 10 * counts.min():
            job.loader.notes.append(
                f"The label {labels[counts.argmin()]} is rare; --balance would weight it up."
            )

        def selection_metric(engine: Engine) -> tuple[str, float]:
            truth = [labels[i] for i in arrays["validation labels"]]
            found = [each["prediction"] for each in self._classify(engine, valid.inputs)]
            name = "macro_f1" if balance else "accuracy"
            return name, label_scores(truth, found)[name]

        amount = f"{len(train):,} rows with {len(labels)} labels"
        example = f"{shown(self.tokenizer, train.inputs[0])} → {labels[arrays['training labels'][0]]}"
        weights = {"class_weights": (counts.sum() / len(labels) / counts).tolist()} if balance else {}
        return Dataset(train, valid, amount, example, selection_metric, weights)

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        return {None: (1, 2), False: (1,), True: (2,)}[self.pairs]

    def predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        return self._predict(engine, texts, lines, every_label=True)

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        return self._predict(engine, texts, lines, every_label=False)

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        report, known = LoadReport(data, "evaluation"), Labels(self.labels)
        rows = _complete(read_labelled(data, reading, report, self.labels), report)
        given, found = list[str](), list[str]()
        for block in in_blocks(_labelled(rows, known, report), _ROWS_AT_ONCE):
            texts, spellings, lines = zip(*block, strict=True)
            self._check_count(len(texts[0]), "evaluation")
            given += spellings
            sequences = encode_rows(self, texts, lines, "evaluation")
            found += [each["prediction"] for each in self._classify(engine, sequences)]
        for warning in report.warnings():
            log.warning(warning)
        if not given:
            raise InputError("no row of the evaluation data has a label")
        names = self._names_of(Counter(given))
        return label_scores([names[spelling] for spelling in given], found, self.labels)

    def _names_of(self, counts: Mapping[str, int]) -> dict[str, str]:
        """For each spelling in the evaluation data, the label that it is scored as."""
        numbered = {str(i): label for i, label in enumerate(self.labels)}
        if set(map(label_key, counts)) <= numbered.keys() and not any(
            map(str.isdecimal, map(label_key, self.labels))
        ):
            log.warning(
                f"Read the labels as the model's, in order: {', '.join(map(' = '.join, numbered.items()))}."
            )
            return {spelling: numbered[label_key(spelling)] for spelling in counts}
        known = Labels(self.labels)
        unknown = {spelling: count for spelling, count in counts.items() if known.index(spelling) is None}
        others = choose_labels(unknown, False, [])
        if len(unknown) == len(counts):
            raise InputError(f"the data's labels are {others!r:.200}, but the model's {self.labels!r:.200}")
        if others:
            log.warning(
                f"The model does not know the label(s) {', '.join(others):.200}; their rows count as wrong."
            )
        spelled = {label_key(label): label for label in others}
        indices = {spelling: known.index(spelling) for spelling in counts}
        return {
            each: spelled[label_key(each)] if i is None else self.labels[i] for each, i in indices.items()
        }

    def _predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], every_label: bool
    ) -> list[Prediction]:
        rows = list(map(self._fields, texts, lines))
        filled = [i for i, row in enumerate(rows) if any(row)]
        sequences = encode_rows(self, [rows[i] for i in filled], [lines[i] for i in filled])
        found = dict(zip(filled, self._classify(engine, sequences, every_label), strict=True))
        return [
            found.get(i) or {"prediction": "", "confidence": 0.0, "probabilities": {}}
            for i in range(len(rows))
        ]

    def _classify(
        self, engine: Engine, sequences: Sequence[Any], every_label: bool = False
    ) -> list[Prediction]:
        predictions: list[Prediction] = [{} for _ in range(len(sequences))]

        for rows, batch in in_batches(sequences):
            for i, probabilities in zip(rows, np.exp(log_softmax(engine.logits(batch))), strict=True):
                best = probabilities.argmax()
                predictions[i] = {"prediction": self.labels[best], "confidence": float(probabilities[best])}
                if every_label:
                    predictions[i]["probabilities"] = dict(
                        zip(self.labels, probabilities.tolist(), strict=True)
                    )
        return predictions

    def _fields(self, text: Text, line: int) -> tuple[str, ...]:
        """A tab separates a pair's texts, and is only text to a model of single ones."""
        splits = isinstance(text, str) and (self.pairs or (self.pairs is None and text.count("\t") == 1))
        parts = (text.split("\t") if splits else [text]) if isinstance(text, str) else text
        fields = tuple(part.strip() for part in parts)
        if any(fields) and len(fields) not in self.texts_at_once:
            wanted = "a pair of texts, with one tab between them" if self.pairs else "one text"
            raise InputError(f"line {line} has {len(fields)} field(s), but the model takes {wanted}")
        return fields

    def _check_count(self, texts: int, role: str) -> None:
        if texts not in self.texts_at_once:
            counts = f"{texts} text(s) a row, but the model takes {self.texts_at_once[0]}"
            raise InputError(f"the {role} data has {counts}: choose them with --columns")


def _examples(arrays: cache.Arrays, role: str) -> Examples:
    inputs, seconds = cache.sequences(arrays, role), arrays[f"{role} seconds"]
    if seconds.any():
        inputs = Packed(inputs.ids, inputs.ends, lambda i, ids: Paired(ids.tolist(), int(seconds[i])))
    labels = arrays[f"{role} labels"]
    targets = Packed(labels, np.arange(1, len(labels) + 1), lambda _, ids: int(ids[0]))
    return Examples(inputs, targets, np.ones(len(labels), np.int64), inputs.lengths())


def _complete(rows: Iterable[Labelled], report: LoadReport) -> Iterator[Labelled]:
    """The rows that have a text and a label."""
    kept = 0
    for texts, label, line in rows:
        if label and any(texts):
            kept += 1
            yield texts, label, line
        else:
            report.left_out[f"there is no {'text' if label else 'label'}"].append(line)
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text and a label")


def _labelled(rows: Iterable[Labelled], known: Labels, report: LoadReport) -> Iterator[Labelled]:
    """The rows whose label is not a mark for a missing one."""
    for row in rows:
        if is_gap(row[1]) and known.index(row[1]) is None:
            report.left_out[f"{row[1]!r} stands for no label"].append(row[2])
        else:
            yield row


def _settle_labels(job: Job, counts: Mapping[str, int], report: LoadReport, names: list[str]) -> set[str]:
    """Fill in the labels' `names` from the training data, and return the spellings that are no label."""
    if job.resumed:
        names += job.resumed.labels
        Labels(names).check_resumable(counts)
        return set()
    exact = job.settings.exact_labels
    gaps = find_gaps(counts, exact)
    if not (counts := {spelling: count for spelling, count in counts.items() if spelling not in gaps}):
        raise InputError("no row of the training data has a label")
    check_classes(counts, report.columns[-1], exact)
    names += choose_labels(counts, exact, report.merges)
    if len(names) < 2:
        raise InputError(f"every row has the label {names[0]!r:.60}, and a classifier needs two or more")
    # Labels that the base model has too keep its order, so that its head goes on learning.
    earlier = list(map(Labels(names).index, job.base.task.label_names if job.base else []))
    if len(earlier) == len(names) and set(earlier) == set(range(len(names))):
        names[:] = [names[i or 0] for i in earlier]
    return gaps


def _with_known_labels(
    rows: Spool[Labelled], counts: Mapping[str, int], labels: Labels, gaps: set[str], report: LoadReport
) -> Iterator[tuple[tuple[str, ...], int, int]]:
    """Each with its label's index."""
    indices = {spelling: None if spelling in gaps else labels.index(spelling) for spelling in counts}
    unseen = ", ".join(
        each for each, i in indices.items() if i is None and each not in gaps and not is_gap(each)
    )
    if all(index is None for index in indices.values()):
        raise InputError(f"no label of the {report.role} data ({unseen:.200}) is in the training data")
    report.labels = found = Counter[str]()
    for texts, spelling, line in rows:
        if (index := indices[spelling]) is not None:
            found[labels.names[index]] += 1
            yield texts, index, line
        elif spelling in gaps or is_gap(spelling):
            report.left_out[f"{spelling!r} stands for no label"].append(line)
        else:
            report.left_out[f"training has no label {unseen:.200}"].append(line)
