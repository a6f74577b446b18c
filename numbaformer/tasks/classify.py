"""Classification of a text, such as by its sentiment, or of the relation between two."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import cache
from numbaformer.data.labels import (
    Labels,
    choose_labels,
    is_gap,
    label_key,
    one_label,
)
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.models import Classifier
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, log_softmax
from numbaformer.tasks.label_sets import keeps_several, settle_classes
from numbaformer.tasks.metrics import label_scores, reliability
from numbaformer.tasks.multi_label import MultiLabel
from numbaformer.tasks.schemas.labelled import Labelled, complete, read_labelled
from numbaformer.tasks.sequence import SequenceTask, mistake, one_each, split_rows, worst
from numbaformer.text.packing import Packer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.objectives import OneLabel

log = logging.getLogger(__name__)

_RARE = 5  # rows. A label with no more keeps them all for training
_WORD = re.compile(r"[^\W\d_]{3}|[\u3400-\u9fff]")


@dataclass(frozen=True)
class Classify(SequenceTask):
    name, model_class = "classify", Classifier
    own_options = *SequenceTask.own_options, "balance", "label_separator"
    labels: list[str]

    @classmethod
    def build(cls, tokenizer: Tokenizer, **fields: Any) -> Any:
        return (MultiLabel if fields.get("multi_label") else cls)(tokenizer, **fields)

    @classmethod
    def read(cls, job: Job) -> Corpus:
        loader, names, training = job.loader, list[str](), job.loader.reports["training"]

        def cells_of(data: Data, report: LoadReport) -> Iterator[Labelled]:
            return read_labelled(data, loader.reading, report, names)

        first = loader.spool(cells_of(loader.data, training))
        has_several = training.has_flags or any(one_label(cell) is None for _, cell, _ in first)
        if has_several or job.settings.label_separator or keeps_several(job, (cell for _, cell, _ in first)):
            return MultiLabel.read(job, first)

        def rows_of(data: Data, report: LoadReport) -> Iterator[tuple[tuple[str, ...], int, int]]:
            rows = loader.spool(complete(_single(cells_of(data, report) if names else first, report), report))
            counts = Counter(spelling for _, spelling, _ in rows)
            gaps = set[str]() if names else settle_classes(job, counts, report, names)
            return _with_known_labels(rows, counts, Labels(names), gaps, report)

        return split_rows(job, rows_of, lambda i: training.labels[names[i]] <= _RARE, labels=names)

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append(name, np.array(targets, np.int32))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        labels, balance, indices = self.labels, job.settings.balance, arrays["training labels"]
        counts = np.bincount(indices, minlength=len(labels)).clip(1)
        if not balance and job.loader.holds_out and counts.max() > 10 * counts.min():
            job.loader.notes.append(
                f"The label {labels[counts.argmin()]} is rare; --balance would weight it up."
            )

        def targets(name: str) -> Packed:
            return one_each(arrays[name], lambda ids: int(ids[0]))

        weights = (counts.sum() / len(labels) / counts).tolist() if balance else None
        amount = f"{len(indices):,} rows with {len(labels)} labels"
        found = self.make_dataset(
            job, arrays, targets, OneLabel(len(labels), weights), amount, labels[indices[0]]
        )
        return found._replace(model_fields={"class_weights": weights} if balance else {}, hints=self._hints())

    def _hints(self) -> list[list[int]]:
        """A name such as `lost_card` is an example of its label."""
        if self.pairs or not all(map(_WORD.search, self.labels)):
            return []
        texts = [[label.replace("_", " ")] for label in self.labels]
        return self.cut(texts, Packer(self.tokenizer).encode)[0]

    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        predictions = []
        for probabilities in np.exp(log_softmax(logits)):
            best = probabilities.argmax()
            prediction = {"prediction": self.labels[best], "confidence": float(probabilities[best])}
            if in_full:
                prediction["probabilities"] = dict(zip(self.labels, probabilities.tolist(), strict=True))
            predictions.append(prediction)
        return predictions

    def combine(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """The windows' mean probabilities, so that a text whose parts disagree gets a low confidence."""
        log_probs = log_softmax(logits)
        for evidence in self.evidence if is_pair else ():
            if (shows_it := log_probs.argmax(1) == evidence).any():
                log_probs = log_probs[shows_it]
                break
        return np.asarray(np.logaddexp.reduce(log_probs) - np.log(len(log_probs)), np.float32)

    @property
    def evidence(self) -> list[int]:
        """An NLI model's labels that one window can prove, whatever the others say. The first prevails."""
        names = [label.lower() for label in self.labels]
        return [names.index(name) for name in ("entailment", "contradiction") if name in names]

    def blank(self) -> Prediction:
        return {"prediction": "", "confidence": 0.0, "probabilities": {}}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        truncate = self.truncates(options)
        report = LoadReport(data, "evaluation")
        cells = _single(read_labelled(data, reading, report, self.labels), report)
        rows = Spool(in_blocks(_labelled(complete(cells, report), Labels(self.labels), report), 2048))
        for warning in report.warnings():
            log.warning(warning)
        if not len(rows):
            raise InputError("no row of the evaluation data has a label")
        names = self._names_of(Counter(spelling for _, spelling, _ in rows))
        truth, found, confidences, mistakes = [names[row[1]] for row in rows], [], [], []
        for block, decided in self.evaluate_rows(engine, rows, truncate):
            found += [each["prediction"] for each in decided]
            confidences += [each["confidence"] for each in decided]
            wrong = (
                mistake(row, names[row[1]], each["prediction"], confidence=each["confidence"])
                for row, each in zip(block, decided, strict=True)
                if each["prediction"] != names[row[1]]
            )
            mistakes += worst(wrong, "confidence")
        are_right = np.array([true == said for true, said in zip(truth, found, strict=True)])
        scores = label_scores(truth, found, self.labels) | reliability(np.array(confidences), are_right)
        return scores | {"mistakes": worst(mistakes, "confidence")}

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


def _single(rows: Iterable[Labelled], report: LoadReport) -> Iterator[Labelled]:
    for texts, cell, line in rows:
        if (label := one_label(cell)) is None:
            raise InputError(
                f"row {line} of {report.origin} has the labels {cell:.80}, but the model gives a text one"
            )
        yield texts, label, line


def _labelled(rows: Iterable[Labelled], known: Labels, report: LoadReport) -> Iterator[Labelled]:
    """The rows whose label is not a mark for a missing one."""
    for row in rows:
        if is_gap(row[1]) and known.index(row[1]) is None:
            report.left_out[f"{row[1]!r} stands for no label"].append(row[2])
        else:
            yield row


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
