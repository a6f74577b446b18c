"""Classification of a text, such as by its sentiment, or of the relation between two."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.models import Classifier, Encoder
from numbaformer.tasks.base import (
    Engine,
    Plan,
    Prediction,
    Start,
    Task,
    Text,
    for_batches,
    log_softmax,
)
from numbaformer.tasks.framing import framed
from numbaformer.tasks.metrics import label_scores
from numbaformer.tasks.planner import Planner
from numbaformer.text.account import Account
from numbaformer.text.data import Data, Reading
from numbaformer.text.labelled import Labelled, distinct_labels, label_key, read_labelled
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

MOST_LABELS = 10_000


@dataclass(frozen=True)
class Classify(Task):
    name = "classify"
    labels: list[str]
    pairs: bool | None = None  # a checkpoint does not say

    @classmethod
    def plan(
        cls,
        data: Data,
        valid: Data | None,
        settings: Settings,
        start: Start | None = None,
        folder: Path | None = None,
    ) -> Plan:
        planner, labels = Planner(settings, start, Encoder, cls.name, folder), list[str]()
        accounts = {"training": Account(data, "training"), "validation": Account(valid, "validation")}

        def read(source: Data, role: str) -> list[Labelled]:
            account = accounts[role]
            rows = _complete(read_labelled(source, planner.reading, labels, account), account)
            labels[:] = labels or _labels_of(rows, start)
            return _with_known_labels(rows, labels, account)

        rows, valid_rows = planner.split(read, data, valid, "rows")
        planner.report(accounts.values(), "rows")
        tokenizer = planner.tokenizer(lambda: (text for row in rows for text in row.texts), "encoder")
        task = cls(tokenizer, planner.max_length, labels, len(rows[0].texts) == 2)
        train, validation = task._examples(rows, "training"), task._examples(valid_rows, "validation")
        planner.choose_recipe(train)
        config = planner.config(tokenizer.vocab_size, decoder_layers=0, segments=2)
        model = Classifier(config, labels, settings.seed)
        counts = np.bincount(np.array(train.targets), minlength=len(labels)).clip(1)
        if settings.balance:
            model.class_weights = (counts.sum() / len(labels) / counts).tolist()
        elif counts.max() > 10 * counts.min():
            planner.notes.append(
                f"The label {labels[counts.argmin()]} is rare; --balance would weight it up."
            )

        def judge(engine: Engine) -> tuple[str, float]:
            found = task._probabilities(engine, validation.inputs).argmax(1)
            name = "macro_f1" if settings.balance else "accuracy"
            return name, label_scores(
                [labels[i] for i in validation.targets or ()], [labels[i] for i in found]
            )[name]

        return planner.plan(
            task, model, (train, validation), f"{len(train):,} rows with {len(labels)} labels", judge
        )

    @property
    def texts_at_once(self) -> tuple[int, ...]:
        return {None: (1, 2), False: (1,), True: (2,)}[self.pairs]

    def predict(
        self, engine: Engine, texts: Sequence[Text], first: int = 1, /, **options: Any
    ) -> list[Prediction]:
        self.check_options(options)
        rows = [self._fields(text, line) for line, text in enumerate(texts, first)]
        filled = [i for i, row in enumerate(rows) if any(row)]
        sequences = framed(self, [rows[i] for i in filled], [i + first for i in filled])
        predictions: list[Prediction] = [
            {"prediction": "", "confidence": 0.0, "probabilities": {}} for _ in rows
        ]
        for i, shares in zip(filled, self._probabilities(engine, sequences).tolist(), strict=True):
            best = int(np.argmax(shares))
            predictions[i] = {"prediction": self.labels[best], "confidence": shares[best]}
            predictions[i]["probabilities"] = dict(zip(self.labels, shares, strict=True))
        return predictions

    def evaluate(self, engine: Engine, data: Data, reading: Reading, **options: Any) -> dict[str, Any]:
        self.check_options(options)
        account = Account(data, "evaluation")
        rows = _complete(read_labelled(data, reading, self.labels), account)
        for warning in account.warnings():
            log.warning(warning)
        spelled = {
            label_key(label): label for label in [*distinct_labels(r.label for r in rows), *self.labels]
        }
        given, numbers = {label_key(row.label) for row in rows}, list(map(str, range(len(self.labels))))
        if given <= set(numbers) and not any(label_key(label).isdecimal() for label in self.labels):
            spelled = dict(zip(numbers, self.labels, strict=True))
            log.warning(
                f"Read the labels as the model's, in order: {', '.join(map(' = '.join, spelled.items()))}."
            )
        truth = [spelled[label_key(row.label)] for row in rows]
        if unknown := sorted(set(truth) - set(self.labels)):
            if len(unknown) == len(set(truth)):
                raise InputError(
                    f"the data's labels are {unknown!r:.200}, but the model's {self.labels!r:.200}"
                )
            log.warning(
                f"The model does not know the label(s) {', '.join(unknown):.200}; their rows count as wrong."
            )
        found = self._probabilities(engine, self._sequences(rows, "evaluation")).argmax(1)
        return label_scores(truth, [self.labels[i] for i in found], self.labels)

    def _fields(self, text: Text, line: int) -> tuple[str, ...]:
        """A tab separates a pair's texts, and is only text to a model of single ones."""
        splits = isinstance(text, str) and (self.pairs or (self.pairs is None and text.count("\t") == 1))
        parts = (text.split("\t") if splits else [text]) if isinstance(text, str) else text
        fields = tuple(self.spelled(part).strip() for part in parts)
        if any(fields) and len(fields) not in self.texts_at_once:
            wanted = "a pair of texts, with one tab between them" if self.pairs else "one text"
            raise InputError(f"line {line} has {len(fields)} field(s), but the model takes {wanted}")
        return fields

    def _sequences(self, rows: Sequence[Labelled], role: str) -> list[list[int]]:
        if len(rows[0].texts) not in self.texts_at_once:
            counts = f"{len(rows[0].texts)} text(s) a row, but the model takes {self.texts_at_once[0]}"
            raise InputError(f"the {role} data has {counts}: choose them with --columns")
        return framed(self, [row.texts for row in rows], [row.line for row in rows], role)

    def _examples(self, rows: Sequence[Labelled], role: str) -> Examples:
        index = {label_key(label): i for i, label in enumerate(self.labels)}
        targets = [index[label_key(row.label)] for row in rows]
        return Examples.read_whole(self._sequences(rows, role), targets, np.ones(len(rows), np.int64))

    def _probabilities(self, engine: Engine, sequences: Sequence[Any]) -> NDArray[np.float32]:
        shares = np.empty((len(sequences), len(self.labels)), np.float32)

        def classify(rows: list[int], batch: list[Any]) -> None:
            shares[rows] = np.exp(log_softmax(engine.logits(batch)))

        for_batches(engine, sequences, classify)
        return shares


def _complete(rows: list[Labelled], account: Account) -> list[Labelled]:
    for part, has in (("label", lambda row: row.label), ("text", lambda row: any(row.texts))):
        if lacking := [row.line for row in rows if not has(row)]:
            if len(lacking) == len(rows):
                raise InputError(f"no row of the {account.role} data has a {part}")
            account.left_out[f"there is no {part}"].extend(lacking)
        rows = [row for row in rows if has(row)]
    return rows


def _with_known_labels(rows: list[Labelled], labels: Sequence[str], account: Account) -> list[Labelled]:
    spelled = {label_key(label): label for label in labels}
    if unseen := [row for row in rows if label_key(row.label) not in spelled]:
        names = ", ".join(distinct_labels(row.label for row in unseen))
        if len(unseen) == len(rows):
            raise InputError(f"no label of the {account.role} data ({names:.200}) is in the training data")
        account.left_out[f"training has no label {names:.200}"].extend(row.line for row in unseen)
        rows = [row for row in rows if label_key(row.label) in spelled]
    account.labels = Counter(spelled[label_key(row.label)] for row in rows)
    return rows


def _labels_of(rows: Sequence[Labelled], start: Start | None) -> list[str]:
    """Labels that the start has too keep its order, so that its head goes on learning."""
    labels = distinct_labels(row.label for row in rows)
    if len(labels) < 2:
        raise InputError(f"every row has the label {labels[0]!r:.60}, and a classifier needs two or more")
    singles = sum(count == 1 for count in Counter(label_key(row.label) for row in rows).values())
    if len(labels) > MOST_LABELS or (len(rows) >= 20 and singles > 0.9 * len(rows)):
        raise InputError(
            f"{len(rows):,} rows have {len(labels):,} different labels, such as {labels[0]!r:.60}. "
            f"They must recur, and be at most {MOST_LABELS:,}: check --columns, whose last is the label's"
        )
    spelled, earlier = (
        {label_key(label): label for label in labels},
        getattr(start and start.task, "labels", []),
    )
    return (
        [spelled[label_key(label)] for label in earlier]
        if sorted(map(label_key, earlier)) == sorted(spelled)
        else labels
    )


TASK = Classify
