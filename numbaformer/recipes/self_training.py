"""The recipe of a classifier whose texts mostly lack a label: it learns from its own guesses too."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbaformer.core.logits import log_softmax
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.base import Prepared, Recipe, Setup, Tuning
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.head_fitting import FOLDS
from numbaformer.recipes.least_change import Head
from numbaformer.recipes.out_of_scope import MeasuredFolds, scope_of_frozen, scope_of_run
from numbaformer.recipes.probe import read_out
from numbaformer.recipes.pseudo_labels import fit_with_guesses
from numbaformer.training import hyperparameters
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import Array, ProblemType
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

_MOST_GUESSED = 10_000  # texts. Finding their neighbours takes quadratic time
_ENOUGH_TO_TUNE = 200  # rows with a label, on which cross-validation can tell whether fine-tuning gains
_FEWEST_TO_REPORT = 20
_SUREST = 0.7  # the share of each label's guesses that fine-tuning may learn from
_FEWEST_TUNED = 1000  # guesses. Beyond that, there are no more of them than rows with a label
_MOST_EPOCHS = 3
_DOUBT = 0.7  # times the logits of a head that has learned guesses, if no labels can calibrate it


@dataclass(frozen=True)
class PartlyLabelled(Examples):
    """The examples are each label's name and the rows with a label."""

    unlabelled: Sequence[Any] = ()

    def digest(self) -> str:
        return super().digest() + Examples(self.unlabelled, None, self.predictions, self.tokens).digest()


class SelfTraining(Recipe):
    def __init__(self, problem_type: ProblemType, names: Sequence[Any]) -> None:
        self.problem_type, self.names = problem_type, names
        self._frozen: _SelfTrainedHead | None = None  # which has the features of the texts already

    def options(self, settings: Settings, setup: Setup) -> dict[str, Any]:
        options: dict[str, Any] = {"probe": True, "folds": 1 if len(setup.valid) else FOLDS}
        if not (settings.batch_size or settings.batch_tokens):  # the guesses make the data larger
            options |= hyperparameters.tuning_update(
                _with_guesses(setup.train, _any_guesses(setup))
            )._asdict()
        return options

    def tuning(self, usual: Tuning, settings: Settings, setup: Setup) -> Tuning:
        return usual._replace(epochs=min(usual.epochs or _MOST_EPOCHS, _MOST_EPOCHS))

    def is_slow(self, settings: Settings) -> bool:
        return True

    def prepare(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> Prepared:
        if (outcome := findings.settled()) and not outcome.tunes:  # to go on tuning, it must guess again
            return Prepared(outcome)
        assert isinstance(model, SequencePredictor)
        model.to(settings.device)
        fitting = _SelfTrainedHead(model, settings, setup, self.problem_type, self.names)
        outcome = findings.conclude(fitting.run(findings))
        examples = _with_guesses(setup.train, fitting.surest_guesses()) if outcome.tunes else None
        self._frozen = None if outcome.tunes else fitting
        return Prepared(outcome, ("head.",), examples)

    def finish(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> dict[str, Any]:
        """Where few rows have a label, the scope is that of all the texts, with the labels that they get."""
        assert isinstance(model, SequencePredictor)
        if len(setup.train) - len(self.names) >= max(_ENOUGH_TO_TUNE, len(_unlabelled(setup)) // 10):
            scope = scope_of_run(model, setup, self.problem_type, findings)
        else:
            fitting = self._frozen or _SelfTrainedHead(model, settings, setup, self.problem_type, self.names)
            scope = scope_of_frozen(*fitting.classified())
        return {"scope": scope and scope.stored()}


class _SelfTrainedHead(MeasuredFolds):
    """Its `hints` are the labels' names. Only rows with a label of their own are ever held out."""

    def run(self, findings: Findings) -> Outcome:
        self._tunes = len(self._distinct()) >= _ENOUGH_TO_TUNE or not self.settings.keep_start
        count, total = len(self._inputs), len(_unlabelled(self.setup))
        log.info(f"Guessing the labels of {count:,} texts" + (f", of {total:,}." if count < total else "."))
        outcome = super().run(findings)
        if len(self.setup.valid):
            return Outcome(self._tunes)
        return outcome if (self.settings.folds or 0) > 1 else self._without_estimate()

    def surest_guesses(self) -> list[tuple[Any, int]]:
        """Inputs with their labels, by the model's present head. Each label keeps its share of them."""
        log_probs = log_softmax(self._logits(self._unlabelled_features))
        labels, share = log_probs.argmax(1), _tuned_guesses(self.setup) / max(1, len(log_probs))
        rng, chosen = np.random.default_rng([self.settings.seed, 8]), list[int]()
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            surest = rows[np.argsort(-log_probs[rows, label], kind="stable")][: round(_SUREST * len(rows))]
            chosen += rng.permutation(surest)[: round(share * len(rows))].tolist()
        return [(self._inputs[row], int(labels[row])) for row in chosen]

    def classified(self) -> tuple[Array, Array]:
        """The features of the texts, and the flags of the labels that the model gives them."""
        features, labelled = self._unlabelled_features, np.arange(len(self.hints), len(self.train))
        if len(labelled):
            features = np.vstack([features, self._features_of(labelled)])
        return features, self.problem_type.dense(self._logits(features).argmax(1).tolist())

    def _logits(self, features: Array) -> Array:
        return Head(*(each.numpy() for each in self.model.head.parameters().values())).logits(features)

    def _probe(self, rows: Array) -> Head:
        rows = rows[self._originals[rows] >= 0]  # the others are the names
        labelled = self._features_of(rows) if len(rows) else self._name_features[:0]
        head = fit_with_guesses(self._name_features, labelled, self._wanted(rows), self._unlabelled_features)
        return Head(*(self.problem_type.softening * each for each in head))

    def _folds(self, order: Array) -> list[Array]:
        return super()._folds(order) if len(order) >= _FEWEST_TO_REPORT else []

    def _unvalidated(self, head: Head) -> Outcome:
        return self._without_estimate()

    def _without_estimate(self) -> Outcome:
        log.info(
            "Too few rows have a label to tell how accurate the model is, or to calibrate its confidence. "
            "To find out, label some other rows, and evaluate it on those."
        )
        scale = 1.0 if self._tunes else _DOUBT / self.problem_type.softening
        return Outcome(self._tunes, ValidationResult(scale=scale))

    def _cross_validate(self, folds: list[Array], findings: Findings) -> Outcome:
        if self._tunes:
            return super()._cross_validate(folds, findings)
        logits = [self._head(self._without(held)).logits(self._features_of(held)) for held in folds]
        result = self._validated(folds, logits, _DOUBT / self.problem_type.softening)
        rows = sum(map(len, folds))
        log.info(f"On {rows:,} held-out rows, {result.name} is {result.score:.1f} ± {result.error:.1f}.")
        return Outcome(False, result)

    def _fine_tune(self, examples: Examples) -> None:
        super()._fine_tune(_with_guesses(examples, self.surest_guesses()))

    @cached_property
    def _inputs(self) -> list[Any]:
        """Those that get a guess."""
        unlabelled = _unlabelled(self.setup)
        order = np.random.default_rng([self.settings.seed, 7]).permutation(len(unlabelled))
        return [unlabelled[row] for row in np.sort(order[:_MOST_GUESSED]).tolist()]

    @cached_property
    def _name_features(self) -> Array:
        return np.vstack(read_out(self.model, self.hints, self.model.features))

    @cached_property
    def _unlabelled_features(self) -> Array:
        return np.vstack([self._name_features[:0], *read_out(self.model, self._inputs, self.model.features)])


def _unlabelled(setup: Setup) -> Sequence[Any]:
    assert isinstance(setup.train, PartlyLabelled)
    return setup.train.unlabelled


def _tuned_guesses(setup: Setup) -> int:
    """About how many fine-tuning learns from."""
    surest = _SUREST * min(len(_unlabelled(setup)), _MOST_GUESSED)
    return int(min(surest, max(_FEWEST_TUNED, len(setup.train))))


def _any_guesses(setup: Setup) -> list[tuple[Any, int]]:
    """Stand-ins for the guesses, before there are any."""
    return [(_unlabelled(setup)[row], 0) for row in range(_tuned_guesses(setup))]


def _with_guesses(examples: Examples, guesses: list[tuple[Any, int]]) -> Examples:
    inputs = [*examples.inputs, *(ids for ids, _ in guesses)]
    targets = [*(examples.targets or ()), *(label for _, label in guesses)]
    return Examples(inputs, targets, np.ones(len(inputs), np.int64), np.array(list(map(len, inputs))))
