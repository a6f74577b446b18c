"""After a classifier is trained: where its labels' rows lie, and how far from them held-out rows do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numbaformer.inference.scope import Scope, unit
from numbaformer.models import Model
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.base import Setup
from numbaformer.recipes.few_shot import FewShot
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.head_fitting import FOLDS, HeadFitting
from numbaformer.recipes.probe import read_out
from numbaformer.training.examples import Examples
from numbaformer.training.problem_types import Array, ProblemType
from numbaformer.training.settings import Settings

KEPT = 0.95  # the share of the texts in scope that get a half or more

_DIRECTIONS = 32
_ROWS_A_LABEL, _FEWEST_ROWS, _MOST_TOKENS = 20, 256, 50_000  # which bound the time that a scope takes
_MOST_HELD_OUT = 500
_FEWEST_HELD_OUT = 5
_MOST_STRAYS = 100
_TYPICAL_LOGIT = 3.0  # of the median held-out row, which is so 0.95 in scope


class MeasuredFolds(HeadFitting):
    """Fine-tuning draws the rows that it learns together, so only a fold shows how far new ones lie."""

    def run(self, findings: Findings) -> Outcome:
        self._findings = findings
        return super().run(findings)

    def after_fold(self, held: Array) -> None:
        learned = self.train.among(self._without(held))
        scope = _uncalibrated(*_sample(self.model, learned, self.problem_type))
        held_out = features_of(self.model, self.train.among(held).inputs)
        self._findings.distances += scope.distances(held_out).tolist()


class FewShotWithScope(FewShot):
    """The recipe of a classifier of texts. `earlier` is the scope of the base model."""

    head_fitting = MeasuredFolds

    def __init__(self, problem_type: ProblemType, hints: Sequence[Any], earlier: Scope | None) -> None:
        super().__init__(problem_type, hints)
        self.earlier = earlier

    def finish(self, model: Model, settings: Settings, setup: Setup, findings: Findings) -> dict[str, Any]:
        if setup.is_own_model:
            return {}
        assert isinstance(model, SequencePredictor)
        if not settings.rehearse:
            scope = scope_of_run(model, setup, self.problem_type, findings)
        elif self.earlier and findings.outcome and not findings.outcome.tunes:  # only the head has changed
            scope = _widened(self.earlier, *_sample(model, setup.train, self.problem_type))
        else:  # the data does not show where the other labels have moved
            scope = None
        return {"scope": scope and scope.stored()}


def scope_of_run(
    model: SequencePredictor, setup: Setup, problem_type: ProblemType, findings: Findings
) -> Scope | None:
    """None if too few rows could be held out."""
    if len(setup.valid):
        return fit_scope(model, setup.train, setup.valid.inputs, problem_type)
    features, flags = _sample(model, setup.train, problem_type)
    if findings.outcome and not findings.outcome.tunes:
        return scope_of_frozen(features, flags)
    return _calibrated(_uncalibrated(features, flags), np.array(findings.distances))


def fit_scope(
    model: SequencePredictor,
    learned: Examples,
    held_out: Sequence[Any],
    problem_type: ProblemType,
    kept: float = KEPT,
) -> Scope | None:
    """From the examples that the model has `learned`, and the inputs of others like them that it has not."""
    scope = _uncalibrated(*_sample(model, learned, problem_type))
    rows = np.random.default_rng(0).permutation(len(held_out))[:_MOST_HELD_OUT]
    features = features_of(model, [held_out[row] for row in rows.tolist()])
    return _calibrated(scope, scope.distances(features), kept)


def scope_of_frozen(features: Array, flags: Array) -> Scope | None:
    """For features that have not been trained on these rows, so that only the scope is cross-validated."""
    distinct = np.sort(np.unique(features.round(3), axis=0, return_index=True)[1])
    rows, distances = distinct[np.argsort(flags[distinct].argmax(1), kind="stable")], list[float]()
    if len(rows) < _FEWEST_HELD_OUT:
        return None
    for fold in range(FOLDS):
        held = rows[fold::FOLDS]
        others = np.setdiff1d(rows, held)
        distances += _uncalibrated(features[others], flags[others]).distances(features[held]).tolist()
    return _calibrated(_uncalibrated(features, flags), np.array(distances))


def features_of(model: SequencePredictor, inputs: Sequence[Any]) -> Array:
    return np.vstack(read_out(model, inputs, model.features))


def _sample(model: SequencePredictor, examples: Examples, problem_type: ProblemType) -> tuple[Array, Array]:
    """The features and the labels' flags of some rows. The labels take turns, and none is missing."""
    order, turns, seen = np.random.default_rng(0).permutation(len(examples)), [], dict[int, int]()
    for row in order.tolist():
        labels = np.atleast_1d((examples.targets or ())[row]).tolist() or [-1]
        turns.append(min(seen.get(label, 0) for label in labels))
        seen.update({label: seen.get(label, 0) + 1 for label in labels})
    order = order[np.argsort(turns, kind="stable")]
    affordable = int(np.searchsorted(examples.tokens[order].cumsum(), _MOST_TOKENS))
    count = min(affordable, max(_FEWEST_ROWS, _ROWS_A_LABEL * problem_type.outputs))
    chosen = examples.among(order[: max(count, sum(turn < 2 for turn in turns))])
    return features_of(model, chosen.inputs), problem_type.dense(chosen.targets or ())


def _uncalibrated(features: Array, flags: Array) -> Scope:
    """Rows with no label have a centre of their own."""
    x = unit(features)
    flags = np.column_stack([flags, ~flags.any(1)]).astype(np.float32)
    flags = flags[:, flags.any(0)]
    centres = flags.T @ x / flags.sum(0)[:, None]
    residuals = x - flags @ centres / flags.sum(1, keepdims=True)

    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(x))  # in rising order
    count = min(_DIRECTIONS, max(1, len(variances) // 4))
    shrinkage = max(1e-12, float(variances.mean()))  # few rows would overrate the largest variances
    usual, large = variances[:-count].mean() + shrinkage, variances[-count:] + shrinkage
    directions = axes[:, -count:] * np.sqrt((1 - usual / large).clip(0))
    return Scope(centres.astype(np.float32), directions.T.astype(np.float32))


def _widened(scope: Scope, features: Array, flags: Array) -> Scope:
    """So that it holds these rows too: with their labels' centres, and one for each that is still outside."""
    scope = replace(scope, centres=np.vstack([scope.centres, _uncalibrated(features, flags).centres]))
    outside = unit(features[scope.distances(features) > scope.limit][:_MOST_STRAYS])
    return replace(scope, centres=np.vstack([scope.centres, outside]))


def _calibrated(scope: Scope, distances: Array, kept: float = KEPT) -> Scope | None:
    """A conformal limit: the next row in scope lies within it, with a chance of `kept`."""
    if len(distances) < _FEWEST_HELD_OUT:
        return None
    rank = int(np.ceil(kept * (len(distances) + 1)))
    if rank <= len(distances):
        limit = float(np.sort(distances)[rank - 1])
    else:  # there are too few for that
        limit = float(max(distances.max(), distances.mean() + 2 * distances.std(ddof=1)))
    typical = float(np.median(distances))
    limit = max(limit, 1.1 * typical + 1e-3)  # or rounding would decide, among rows that are all alike
    return replace(scope, limit=limit, slope=_TYPICAL_LOGIT / (limit - typical))
