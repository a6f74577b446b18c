"""Classification of a text, such as by its sentiment, or of the relation between two.

A text has one label, or with `MultiLabel` any number of them.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer import losses
from numbaformer.core.layout import pack
from numbaformer.core.logits import log_softmax
from numbaformer.data import cache
from numbaformer.data.label_names import in_words
from numbaformer.data.labels import Labels, as_list, choose_labels, is_gap, label_key, labels_in, one_label
from numbaformer.data.packed import Packed
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Data, Reading
from numbaformer.data.spool import Spool, in_blocks
from numbaformer.errors import InputError
from numbaformer.inference.passes import encoder_pass, finite
from numbaformer.inference.scope import IN_SCOPE, Scope
from numbaformer.inference.windows import short_passage
from numbaformer.models import Classifier
from numbaformer.pretrained.heads import MULTI_LABEL, HubFiles
from numbaformer.pretrained.writer import HubSettings
from numbaformer.recipes.few_shot import FewShot
from numbaformer.recipes.imitation import Flags, Imitation, Probabilities
from numbaformer.recipes.out_of_scope import FewShotWithScope
from numbaformer.tasks.base import Corpus, Dataset, Engine, Job, Prediction, Program, Text, View, WebTask
from numbaformer.tasks.common.label_sets import keeps_several, settle_classes, settle_several
from numbaformer.tasks.common.named_labels import read_with_names, with_unlabelled
from numbaformer.tasks.common.rejection import checked_name, rejected_as, scope_scores
from numbaformer.tasks.common.sequence import SequenceTask, one_each, split_rows
from numbaformer.tasks.schemas.labelled import Labelled, complete, read_labelled
from numbaformer.text.packing import Packer
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.metrics import Mistakes, coverage, label_scores, multi_label_scores, reliability
from numbaformer.training.problem_types import OneLabel, ProblemType, SeveralLabels

log = logging.getLogger(__name__)

Listed = tuple[tuple[str, ...], list[str], int]

_RARE = 5  # rows. A label with no more keeps them all for training
_WORD = re.compile(r"[^\W\d_]{3}|[\u3400-\u9fff]")
_MEASURED_ROWS, _MEASURED_CHARACTERS = 500, 20_000
_SHORTEST_PASSAGE = 32  # tokens

# Parts of the program in an export's README.
_EVIDENCE = """\
    for label in {labels} if not isinstance(text, str) else []:  # which one window can prove
        if label in logits.argmax(1):
            logits = logits[logits.argmax(1) == label]
"""
_LIKELIEST = """\
    odds = np.exp(logits - logits.max(1, keepdims=True))
    probabilities = (odds / odds.sum(1, keepdims=True)).mean(0)
    return config["id2label"][str(probabilities.argmax())]
"""
_EACH_LIKELY = """\
    return [config["id2label"][str(i)] for i in np.flatnonzero(logits.max(0) > 0)]
"""


@dataclass(frozen=True)
class Classify(SequenceTask):
    name, model_class = "classify", Classifier
    own_options = *SequenceTask.own_options, "balance", "labels", "label_separator"
    read_rows = staticmethod(read_labelled)

    labels: list[str]
    scope: dict[str, Any] | None = field(default=None, kw_only=True, repr=False)  # a stored `Scope`

    @classmethod
    def build(cls, tokenizer: Tokenizer, **fields: Any) -> Any:
        return (cls.with_several_labels() if fields.get("multi_label") else cls)(tokenizer, **fields)

    @classmethod
    def with_several_labels(cls) -> type["MultiLabel"]:
        return MultiLabel

    @classmethod
    def read(cls, job: Job) -> Corpus:
        if job.settings.labels:
            return read_with_names(job)
        loader, names, training = job.loader, list[str](), job.loader.reports["training"]

        def cells_of(data: Data, report: LoadReport) -> Iterator[Labelled]:
            return cls.read_rows(data, loader.reading, report, names)

        first = loader.spool(cells_of(loader.data, training))
        has_several = training.has_flags or any(one_label(cell) is None for _, cell, _ in first)
        if has_several or job.settings.label_separator or keeps_several(job, (cell for _, cell, _ in first)):
            return cls.with_several_labels().read_after(job, first)

        def rows_of(data: Data, report: LoadReport) -> Iterator[tuple[tuple[str, ...], int, int]]:
            rows = loader.spool(complete(_single(cells_of(data, report) if names else first, report), report))
            counts = Counter(spelling for _, spelling, _ in rows)
            gaps = set[str]() if names else settle_classes(job, counts, report, names)
            return _with_known_labels(rows, counts, Labels(names), gaps, report)

        corpus = split_rows(job, rows_of, lambda i: training.labels[names[i]] <= _RARE, labels=names)
        if job.base and cls.reads_text and 2 * sum(training.labels.values()) < training.rows:
            loader.notes.append(
                "Most rows were left out. With --labels, texts that have no label are learned too."
            )
        return corpus

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append(name, np.array(targets, np.int32))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        labels, balance, indices = self.labels, job.settings.balance, arrays["training labels"]
        counts = np.bincount(indices, minlength=len(labels)).clip(1)
        if not (balance or job.settings.labels) and job.loader.holds_out and counts.max() > 10 * counts.min():
            job.loader.notes.append(
                f"The label {labels[counts.argmin()]} is rare; --balance would weight it up."
            )

        def targets(name: str) -> Packed:
            return one_each(arrays[name], int)

        weights = (counts.sum() / len(labels) / counts).tolist() if balance else None
        amount = f"{len(indices):,} rows with {len(labels)} labels"
        problem_type = OneLabel(len(labels), weights)
        found = self.make_dataset(job, arrays, targets, problem_type, amount, labels[indices[0]])
        if job.settings.labels:
            return with_unlabelled(found, problem_type, arrays)
        return found._replace(loss=losses.weighted(weights) if weights else None)

    def imitation(self) -> Imitation:
        return Probabilities(prefixes=[self.prefix], truncation_side=self.truncation_side)

    def for_student(self, tokenizer: Tokenizer, kept: Sequence[int]) -> Self:
        """The scope is in the teacher's features, which the student does not have."""
        return replace(super().for_student(tokenizer, kept), scope=None)

    def recipe(self, job: Job, problem_type: ProblemType) -> FewShot:
        return FewShotWithScope(problem_type, self.hints(), job.base.task.known_scope if job.base else None)

    @cached_property
    def known_scope(self) -> Scope | None:
        return Scope.from_stored(self.scope) if self.scope else None

    def outputs(self, engine: Engine, sequences: Sequence[Any]) -> NDArray[np.float32]:
        """With a scope, a last column says how far in it each sequence is."""
        if (scope := self.known_scope) is None:
            return super().outputs(engine, sequences)
        return np.array(
            encoder_pass(engine, sequences, lambda _, each: finite(engine.logits_in_scope(each, scope)))
        )

    def predict(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        name = checked_name(options.pop("reject", None), bool(self.scope))
        return [rejected_as(name, each) for each in super().predict(engine, texts, lines, **options)]

    def predict_briefly(
        self, engine: Engine, texts: Sequence[Text], lines: Sequence[int], /, **options: Any
    ) -> list[Prediction]:
        name = checked_name(options.pop("reject", None), bool(self.scope))
        if self.scope and name is None:
            return self._without_scope.predict_briefly(engine, texts, lines, **options)
        return [rejected_as(name, each) for each in super().predict_briefly(engine, texts, lines, **options)]

    @cached_property
    def _without_scope(self) -> Self:
        return replace(self, scope=None) if self.scope else self

    def hints(self) -> list[list[int]]:
        """A name such as `lost_card` is an example of its label."""
        if self.pairs or not all(map(_WORD.search, self.labels)):
            return []
        texts = [[in_words(label)] for label in self.labels]
        return self.cut(texts, Packer(self.tokenizer).encode)[0]

    def decide(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        count = len(self.labels)
        found = self.choose(logits[:, :count], in_full)
        for prediction, in_scope in zip(found, logits[:, count:].ravel().tolist(), strict=False):
            prediction[IN_SCOPE] = in_scope
        return found

    def combine(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """A long text is as far in scope as its windows are on average."""
        count = len(self.labels)
        return np.append(self.combine_logits(logits[:, :count], is_pair), logits[:, count:].mean(0))

    def choose(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
        predictions = []
        for probabilities in np.exp(log_softmax(logits)):
            best = probabilities.argmax()
            prediction = {"prediction": self.labels[best], "confidence": float(probabilities[best])}
            if in_full:
                prediction["probabilities"] = dict(zip(self.labels, probabilities.tolist(), strict=True))
            predictions.append(prediction)
        return predictions

    def combine_logits(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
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

    @property
    def view(self) -> View:
        is_nli = self.evidence and 2 in self.texts_at_once
        return View("labels", "Premise", "Hypothesis") if is_nli else View("labels")

    def blank(self) -> Prediction:
        return {"prediction": "", "confidence": 0.0, "probabilities": {}}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        truncate, reject = (
            self.truncates(options, "reject"),
            checked_name(options.get("reject"), bool(self.scope)),
        )
        report = LoadReport(data, "evaluation")
        cells = _single(self.read_rows(data, reading, report, self.labels), report)
        rows = Spool(in_blocks(_labelled(complete(cells, report), Labels(self.labels), report), 2048))
        report.warn()
        if not len(rows):
            raise InputError("no row of the evaluation data has a label")
        names = self._names_of(Counter(spelling for _, spelling, _ in rows), reject)
        task, in_scope = self if reject else self._without_scope, list[float]()

        def results() -> Iterator[tuple[Any, Prediction]]:
            for row, result in task.evaluate_rows(engine, rows, truncate, report):
                in_scope.append(result.get(IN_SCOPE, 1.0))
                yield row, rejected_as(reject, result)

        truth, found, others = self._compare(results(), names.__getitem__, str)
        if reject:
            others |= scope_scores(in_scope, [label != reject for label in truth])
        return label_scores(truth, found, self.labels) | others

    def _compare(
        self,
        results: Iterable[tuple[Any, Prediction]],
        truth_of: Callable[[Any], Any],
        comparable: Callable[[Any], Any],
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """Each row's truth and prediction; and the calibration and the worst mistakes, as scores."""
        truth, found, confidences, are_right = [], [], [], []
        mistakes = Mistakes("confidence")
        for row, result in results:
            truth.append(truth_of(row[1]))
            found.append(result["prediction"])
            confidences.append(result["confidence"])
            are_right.append(comparable(truth[-1]) == comparable(found[-1]))
            if not are_right[-1]:
                mistakes.add(row, truth[-1], found[-1], result["confidence"])
        calibration = reliability(np.array(confidences), np.array(are_right))
        curve = coverage(np.array(confidences), np.array(are_right))
        return truth, found, {**calibration, "coverage": curve, "mistakes": mistakes.worst()}

    def _names_of(self, counts: Mapping[str, int], reject: str | None) -> dict[str, str]:
        """For each spelling in the evaluation data, the label that it is scored as."""
        numbered = {str(i): label for i, label in enumerate(self.labels)}
        has_numbers = any(label_key(label).isdecimal() for label in self.labels)
        if set(map(label_key, counts)) <= numbered.keys() and not has_numbers:
            log.warning(
                f"Read the labels as the model's, in order: {', '.join(map(' = '.join, numbered.items()))}."
            )
            return {spelling: numbered[label_key(spelling)] for spelling in counts}
        known = Labels(self.labels)
        unknown = {spelling: count for spelling, count in counts.items() if known.index(spelling) is None}
        if reject:  # which is the right answer to a label that the model does not know
            indices = {spelling: known.index(spelling) for spelling in counts}
            return {spelling: reject if i is None else self.labels[i] for spelling, i in indices.items()}
        others = choose_labels(unknown, False, [])
        if len(unknown) == len(counts):
            raise InputError(f"the data's labels are {others!r:.200}, but the model's {self.labels!r:.200}")
        if others:
            log.warning(
                f"The model does not know the label(s) {', '.join(others):.200}; their rows count as wrong."
            )
        spelled = {label_key(label): label for label in others}
        names = {}
        for spelling in counts:
            index = known.index(spelling)
            names[spelling] = spelled[label_key(spelling)] if index is None else self.labels[index]
        return names

    @classmethod
    def from_hub(cls, files: HubFiles) -> dict[str, Any] | None:
        if files.has_one_output:
            return None
        fields = super().from_hub(files) or {}
        fields["labels"] = files.labels(MULTI_LABEL)
        activation = files.modules.activation(files.settings, "Identity", "Sigmoid", "Softmax")
        if activation == "Sigmoid" or files.settings.get("problem_type", None) == MULTI_LABEL:
            fields["multi_label"] = True
        return fields

    def sample_outputs(self, engine: Engine, text: str, ids: list[int]) -> dict[str, Any]:
        [row], count = self.outputs(engine, [ids]).tolist(), len(self.labels)
        return {"logits": row[:count], **({IN_SCOPE: row[count]} if self.scope else {})}

    def client_program(self) -> Program:
        evidence = _EVIDENCE.format(labels=self.evidence) if self.evidence else ""
        return self.program_that(evidence + _LIKELIEST)

    def web_task(self) -> WebTask:
        return self.web_task_of("classify", labels=self.labels, evidence=self.evidence)


@dataclass(frozen=True)
class MultiLabel(Classify):
    """Each label is a yes or a no of its own. `Classify` hands over to it, by the data or the checkpoint."""

    tuning_lr = 2e-4

    multi_label: bool = True
    label_separator: str | None = None
    passage_length: int | None = None  # tokens: that of the texts it learned from, where that is known

    @classmethod
    def read_after(cls, job: Job, training: Iterable[Labelled]) -> Corpus:
        """The `training` rows have been read already, to see whether they have several labels."""
        loader, names = job.loader, list[str]()
        separator = job.settings.label_separator or getattr(job.earlier, "label_separator", None)

        def rows_of(data: Data, report: LoadReport) -> Iterator[tuple[tuple[str, ...], list[int], int]]:
            cells = cls.read_rows(data, loader.reading, report, names) if names else training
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
        fields = {**corpus.fields, "passage_length": _passage_length(job, corpus, tokenizer)}
        return super().tokenise(job, corpus._replace(fields=fields), tokenizer, writer)

    def write_targets(self, writer: cache.Writer, name: str, targets: Sequence[Any]) -> None:
        writer.append_sequences(name, *pack(targets), len(self.labels))

    def dataset(self, job: Job, arrays: cache.Arrays) -> Dataset:
        if job.settings.balance:
            raise InputError("balance is for one label a text; with several, each gets its own threshold")
        first = [self.labels[i] for i in cache.sequences(arrays, "training labels")[0]]
        amount = f"{len(arrays['training labels ends']):,} rows with any of {len(self.labels)} labels"
        problem_type = SeveralLabels(len(self.labels))
        targets = partial(cache.sequences, arrays)
        found = self.make_dataset(job, arrays, targets, problem_type, amount, ", ".join(first) or "none")
        return found._replace(loss=losses.multi_label())

    def choose(self, logits: NDArray[np.float32], in_full: bool) -> list[Prediction]:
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

    def combine_logits(self, logits: NDArray[np.float32], is_pair: bool) -> NDArray[np.float32]:
        """A text has each label that any of its windows has."""
        return np.asarray(logits.max(0))

    def imitation(self) -> Imitation:
        return Flags(prefixes=[self.prefix], truncation_side=self.truncation_side)

    def hints(self) -> list[list[int]]:
        return []

    def passage(self, is_pair: bool) -> int:
        """A model that learned from sentences misses a label's sentence among many others."""
        return self.passage_length or short_passage(self)

    def blank(self) -> Prediction:
        return {"prediction": [], "confidence": 0.0, "probabilities": {}}

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        truncate = self.truncates(options, "label_separator")
        report, known = LoadReport(data, "evaluation"), Labels(self.labels)
        cells = self.read_rows(data, reading, report, self.labels)
        rows = _listed(cells, options.get("label_separator", self.label_separator), report)

        def truth_of(spellings: list[str]) -> list[str]:
            true = set()
            for spelling in spellings:
                if (index := known.index(spelling)) is not None:
                    true.add(self.labels[index])
                elif not is_gap(spelling):
                    true.add(spelling)
            return sorted(true)

        truth, found, others = self._compare(
            self.evaluate_rows(engine, rows, truncate, report), truth_of, set
        )
        report.warn()
        scores = multi_label_scores(truth, found, self.labels)
        if unknown := [name for name in scores["labels"] if known.index(name) is None]:
            log.warning(
                f"The model does not know the label(s) {', '.join(unknown):.200}, which count as missed. "
                "If a cell joins several, give --label-separator."
            )
        return scores | others

    def hub_settings(self) -> HubSettings:
        usual = super().hub_settings()
        return usual._replace(config={**usual.config, "problem_type": MULTI_LABEL})

    def client_program(self) -> Program:
        return self.program_that(_EACH_LIKELY)

    def web_task(self) -> WebTask:
        return self.web_task_of("classify", labels=self.labels, multi_label=True)


def _single(rows: Iterable[Labelled], report: LoadReport) -> Iterator[Labelled]:
    for texts, cell, line in rows:
        if (label := one_label(cell)) is None:
            raise InputError(f"{report.row(line)} has the labels {cell:.80}, but the model gives a text one")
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


def _passage_length(job: Job, corpus: Corpus, tokenizer: Tokenizer) -> int | None:
    """What nearly all of the first training rows fit in. Corrections to a model leave it as it was."""
    if job.resumed or (job.base and not job.loader.holds_out):
        return getattr(job.earlier, "passage_length", None)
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
        is_broken = cell.startswith(("['", '["')) and as_list(cell) is None
        if is_broken or not all(isinstance(label, str | int) for label in labels):
            raise InputError(f"{report.row(line)} has the labels {cell:.80}, not a list of names")
        if any(texts):
            kept += 1
            yield texts, list(dict.fromkeys(map(str, labels))), line
        else:
            report.left_out["there is no text"].append(line)
    if not kept:
        raise InputError(f"no row of the {report.role} data has a text")
