"""Classification in which a text has any number of labels. Each is a yes or a no of its own."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import pack
from numbaformer.data import cache
from numbaformer.data.labels import Labels, is_gap, labels_in
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.models import Classifier
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction
from numbaformer.tasks.label_sets import settle_several
from numbaformer.tasks.metrics import multi_label_scores, reliability
from numbaformer.tasks.schemas.labelled import Labelled, read_labelled
from numbaformer.tasks.sequence import SequenceTask, mistake, split_rows, worst
from numbaformer.tasks.windows import short_passage
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.objectives import SeveralLabels

log = logging.getLogger(__name__)

Listed = tuple[tuple[str, ...], list[str], int]

_RARE = 5  # rows. A label with no more keeps them all for training
_MEASURED_ROWS, _MEASURED_CHARACTERS = 500, 20_000
_SHORTEST_PASSAGE = 32  # tokens


@dataclass(frozen=True)
class MultiLabel(SequenceTask):
    """`Classify`, which is defined later and so keeps the name, hands over to it."""

    name, model_class = "classify", Classifier
    tuning_lr = 2e-4
    labels: list[str]
    multi_label: bool = True
    label_separator: str | None = None
    passage_length: int | None = None  # tokens: that of the texts it learned from, where that is known

    @classmethod
    def read(cls, job: Job, training: Iterable[Labelled] = ()) -> Corpus:
        """The `training` rows have been read already, to see whether they have several labels."""
        loader, names = job.loader, list[str]()
        earlier = job.resumed or (job.base and job.base.task)
        separator = job.settings.label_separator or getattr(earlier, "label_separator", None)

        def rows_of(data: Data, report: LoadReport) -> Iterator[tuple[tuple[str, ...], list[int], int]]:
            cells = read_labelled(data, loader.reading, report, names) if names else training
            rows = loader.spool(_listed(cells, separator, report))
            counts = Counter(label for _, labels, _ in rows for label in labels)
            names[:] = names or settle_several(job, counts, report)
            known = Labels(names)
            indices = {spelling: known.index(spelling) for spelling in counts}
            if unseen := [each for each, i in indices.items() if i is None and not is_gap(each)]:
                loader.warnings.append(
                    f"Left out the label(s) {', '.join(unseen):.200}, which training lacks."
                )
            report.labels = own = Counter[str]()
            for texts, labels, line in rows:
                targets = sorted({i for i in map(indices.get, labels) if i is not None})
                own.update(names[i] for i in targets)
                yield texts, targets, line

        def is_rare(targets: list[int]) -> bool:
            return any(loader.reports["training"].labels[names[i]] <= _RARE for i in targets)

        return split_rows(job, rows_of, is_rare, labels=names, multi_label=True, label_separator=separator)

    @classmethod
    def tokenise(cls, job: Job, corpus: Corpus, tokenizer: Tokenizer, writer: cache.Writer) -> Self:
        corpus.fields["passage_length"] = _passage_length(job, corpus, tokenizer)
        return super().tokenise(job, corpus, tokenizer, writer)

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append_sequences(name, *pack(targets), len(self.labels))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        if job.settings.balance:
            raise InputError("balance is for one label a text; with several, each gets its own threshold")
        first = [self.labels[i] for i in cache.sequences(arrays, "training labels")[0]]
        amount = f"{len(arrays['training ends']):,} rows with any of {len(self.labels)} labels"
        objective = SeveralLabels(len(self.labels))
        found = self.make_dataset(
            job,
            arrays,
            lambda name: cache.sequences(arrays, name),
            objective,
            amount,
            ", ".join(first) or "none",
        )
        return found._replace(model_fields={"multi_label": True})

    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        """The thresholds are in the head's bias. The confidence is that the whole list is right."""
        predictions = []
        for row, probabilities in zip(logits, _sigmoid(logits), strict=True):
            prediction: Prediction = {
                "prediction": [self.labels[i] for i in np.flatnonzero(row > 0)],
                "confidence": float(np.maximum(probabilities, 1 - probabilities).prod()),
            }
            if in_full:
                prediction["probabilities"] = dict(zip(self.labels, probabilities.tolist(), strict=True))
            predictions.append(prediction)
        return predictions

    def combine(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """A text has each label that any of its windows has."""
        return np.asarray(logits.max(0))

    def passage(self, is_pair: bool) -> int:
        """A model that learned from sentences misses a label's sentence among many others."""
        return self.passage_length or short_passage(self)

    def blank(self) -> Prediction:
        return {"prediction": [], "confidence": 0.0, "probabilities": {}}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        truncate = self.truncates(options, "label_separator")
        report, known = LoadReport(data, "evaluation"), Labels(self.labels)
        cells = read_labelled(data, reading, report, self.labels)
        rows = _listed(cells, options.get("label_separator", self.label_separator), report)
        truth, found, mistakes, confidences = list[list[str]](), list[list[str]](), [], []
        for block, decided in self.evaluate_rows(engine, rows, truncate):
            wrong = []
            for row, each in zip(block, decided, strict=True):
                spelled = [(label, known.index(label)) for label in row[1]]
                true = {
                    self.labels[i] if i is not None else s
                    for s, i in spelled
                    if i is not None or not is_gap(s)
                }
                truth.append(sorted(true))
                found.append(each["prediction"])
                confidences.append(each["confidence"])
                if true != set(found[-1]):
                    wrong.append(mistake(row, truth[-1], found[-1], confidence=each["confidence"]))
            mistakes += worst(wrong, "confidence")
        for warning in report.warnings():
            log.warning(warning)
        scores = multi_label_scores(truth, found, self.labels)
        if unknown := [name for name in scores["labels"] if known.index(name) is None]:
            log.warning(
                f"The model does not know the label(s) {', '.join(unknown):.200}, which count as missed. "
                "If a cell joins several, give --label-separator."
            )
        are_right = np.array([set(true) == set(said) for true, said in zip(truth, found, strict=True)])
        return (
            scores
            | reliability(np.array(confidences), are_right)
            | {"mistakes": worst(mistakes, "confidence")}
        )


def _passage_length(job: Job, corpus: Corpus, tokenizer: Tokenizer) -> int | None:
    """What nearly all of the first training rows fit in. Corrections to a model leave it as it was."""
    if earlier := job.resumed or (job.base and not job.loader.holds_out and job.base.task):
        return getattr(earlier, "passage_length", None)
    rows = islice(corpus.parts["training"], _MEASURED_ROWS)
    texts = [max(row[0], key=len)[:_MEASURED_CHARACTERS] for row in rows]
    lengths = list(map(len, tokenizer.encode_batch(texts, special_tokens=False)))
    return max(_SHORTEST_PASSAGE, int(np.percentile(lengths, 90)))


def _sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _listed(rows: Iterable[Labelled], separator: str | None, report: LoadReport) -> Iterator[Listed]:
    """The rows that have a text. One with no label is an example too."""
    kept = 0
    for texts, cell, line in rows:
        labels = labels_in(cell, separator)
        is_broken = cell.startswith(("['", '["')) and labels == labels_in(f" {cell}", separator)
        if is_broken or not all(isinstance(label, str | int) for label in labels):
            raise InputError(f"row {line} of {report.origin} has the labels {cell:.80}, not a list of names")
        if any(texts):
            kept += 1
            yield texts, list(dict.fromkeys(map(str, labels))), line
        else:
            report.left_out["there is no text"].append(line)
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text")
