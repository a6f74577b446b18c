"""What a classifier or a scorer does before its first step: fit its head, and cross-validate on few rows."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaformer.data.batching import batch_by_length
from numbaformer.inference.engine import NativeEngine
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.probe import features_of, fit_probe
from numbaformer.training import recipe
from numbaformer.training.budget import Budget
from numbaformer.training.examples import Examples
from numbaformer.training.fit import make_trainer
from numbaformer.training.objectives import Array, Number, Objective, Verdict
from numbaformer.training.records import TrainingState
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_PROBED_ROWS = 4096  # fine-tuning soon overtakes a probe of more
_ENOUGH_HELD_OUT = 200  # rows, after which further folds would tell little more
_ENOUGH_TO_REPORT = 50  # where they choose nothing and calibrate nothing
_ENOUGH_TO_WIN = 100  # on which a clear lead ends cross-validation
_GOOD = 80  # a probe's score


class HeadStart(NamedTuple):
    """The head to start from, and what cross-validation found."""

    weight: Array
    bias: Array
    verdict: Verdict | None = None
    tunes: bool = True  # False if the probe is better left as it is


class HeadFitting:
    """`hints` has a sequence for each label, such as its name, which the probe learns as one more row."""

    def __init__(
        self,
        model: SequencePredictor,
        train: Examples,
        objective: Objective,
        hints: Sequence[Any],
        settings: Settings,
    ) -> None:
        self.model, self.train, self.objective, self.settings = model, train, objective, settings
        self.hints, self.targets = hints, train.targets or ()
        self.random = np.random.default_rng([settings.seed, 3])
        self.order = self.random.permutation(len(train))
        self._features: dict[int, Array] = {}

    def run(self) -> HeadStart:
        head = self._head(self.order)
        if (self.settings.folds or 0) <= 1:
            return HeadStart(*head)
        verdict, tunes = self._cross_validate()
        log.info("Fine-tuning on all the rows." if tunes else "Keeping the encoder frozen.")
        return HeadStart(*head, verdict, tunes)

    def _head(self, rows: Array) -> tuple[Array, Array]:
        weight, bias = (each.numpy() for each in self.model.head.parameters().values())
        if not (self.settings.probe or (self.settings.from_ and isinstance(self.objective, Number))):
            return weight, bias
        rows = self._sample(rows)
        features, wanted = self._features_of(rows), self._wanted(rows)
        if not self.settings.probe:  # a scorer keeps its head, on the scale of the standardised targets
            outputs = features @ weight.T + bias
            scale = 1 / max(1e-3, float(outputs.std()))
            return scale * weight, scale * (bias - outputs.mean())
        if self.hints:
            features = np.vstack([features, features_of(self.model, self.hints)])
            wanted = np.vstack([wanted, np.eye(len(self.hints), dtype=bool)])
        weight, bias = fit_probe(features, wanted, self.objective)
        return self.objective.softening * weight, self.objective.softening * bias

    def _sample(self, rows: Array) -> Array:
        """No label is missing from it."""
        if len(rows) <= _PROBED_ROWS or not isinstance(self.targets[0], int):
            return rows[:_PROBED_ROWS]
        firsts = np.unique([self.targets[i] for i in rows.tolist()], return_index=True)[1]
        return np.asarray(rows[np.union1d(firsts, np.arange(_PROBED_ROWS))])

    def _cross_validate(self) -> tuple[Verdict, bool]:
        folds = self._folds()
        heads = [self._head(self._without(held)) for held in folds]
        frozen = [
            self._features_of(held) @ weight.T + bias
            for held, (weight, bias) in zip(folds, heads, strict=True)
        ]
        is_good = self._judged(frozen, frozen, folds).score >= _GOOD

        tuned: list[Array] = []
        for held, head in zip(folds, heads, strict=True):
            log.info(f"Cross-validating: fold {len(tuned) + 1} of {len(folds)} at most.")
            tuned.append(self._tuned_logits(held, *head))
            rows = sum(map(len, tuned))
            if len(tuned) == len(folds) or (self.settings.probe and rows >= _ENOUGH_TO_WIN):
                before = self._judged(frozen[: len(tuned)], frozen, folds)
                after = self._judged(tuned, frozen, folds)
                if after.score > before.score + after.error:  # more folds would only confirm it
                    break

        rival = f"{before.score:.1f} with the encoder frozen and " if self.settings.probe else ""
        log.info(
            f"On {rows:,} held-out rows, {after.name} is {rival}{after.score:.1f} ± {after.error:.1f} "
            "fine-tuned."
        )
        # Fine-tuning usually gains much on a poor probe, which is therefore kept only if it clearly wins.
        if self.settings.keep_start and after.score < before.score:
            if is_good or after.score < before.score - 2 * before.error:
                return before, False
            log.info("That gap is within chance, and fine-tuning usually gains on such a probe.")
        # A fold takes fewer steps than the run will, so its logits are smaller.
        shorter = (1 - len(folds[0]) / len(self.train)) ** self.objective.growth
        return after._replace(scale=shorter * after.scale), True

    def _tuned_logits(self, held: Array, weight: Array, bias: Array) -> Array:
        """From the model tuned on the other rows. The model ends as it began."""
        start = {each: each.numpy() for each in self.model.parameters().values() if each.trainable}
        self.model.head.load_weights({"weight": weight, "bias": bias})
        self._fine_tune(self.train.among(self._without(held)))
        logits = self._logits(held)
        for parameter, values in start.items():
            parameter.assign(values)
        return logits

    def _without(self, held: Array) -> Array:
        return np.asarray(self.order[~np.isin(self.order, held)])

    def _judged(self, logits: list[Array], frozen: list[Array], folds: list[Array]) -> Verdict:
        """`logits` are those of the first few folds."""
        found, probed = np.vstack(logits), np.vstack(frozen[: len(logits)])
        usual = self.objective.usual_scale(found, probed) if self.settings.probe else 1.0
        verdict = self.objective.judge(usual * found, self._wanted(np.concatenate(folds[: len(logits)])))
        return verdict._replace(scale=usual * verdict.scale)

    def _folds(self) -> list[Array]:
        """Stratified, and only as many as give enough held-out rows. A label's only row is never held out."""
        order, count = self.order, self.settings.folds or 0
        if isinstance(self.targets[0], int):
            labels = np.array([self.targets[i] for i in order.tolist()])
            if (recurs := np.bincount(labels)[labels] > 1).any():
                order = order[recurs][np.argsort(labels[recurs], kind="stable")]
        folds = [order[first::count] for first in range(min(count, len(order)))]
        only_reports = isinstance(self.objective, Number) and not self.settings.keep_start
        return folds[: -(-(_ENOUGH_TO_REPORT if only_reports else _ENOUGH_HELD_OUT) // len(folds[0]))]

    def _fine_tune(self, examples: Examples) -> None:
        """As the run itself will, but for as many steps as these rows take."""
        per_epoch = examples.steps_per_epoch(self.settings)
        steps = per_epoch * (self.settings.epochs or recipe.tuning_epochs(len(self.train)))
        settings = self.settings.updated({"steps": steps})
        trainer, warmup = make_trainer(self.model, settings), min(settings.warmup or 0, steps // 2)
        trainer.optimiser.schedule = Budget(settings, per_epoch, warmup, 0, TrainingState("")).rate
        for _, batches in zip(range(steps), examples.updates(settings), strict=False):
            trainer.accumulate([(each.inputs, each.targets) for each in batches])

    def _logits(self, rows: Array) -> Array:
        engine, found = NativeEngine(self.model), np.zeros((len(rows), self.objective.outputs), np.float32)
        for part in batch_by_length(self.train.tokens[rows], tokens=2048):
            found[part] = engine.logits([self.train.inputs[i] for i in rows[part].tolist()])
        return found

    def _wanted(self, rows: Array) -> Array:
        return self.objective.dense([self.targets[i] for i in rows.tolist()])

    def _features_of(self, rows: Array) -> Array:
        """Of the encoder as it started. Each row's are computed once."""
        new = [i for i in rows.tolist() if i not in self._features]
        found = features_of(self.model, [self.train.inputs[i] for i in new])
        self._features.update(zip(new, found, strict=True))
        return np.stack([self._features[i] for i in rows.tolist()])
