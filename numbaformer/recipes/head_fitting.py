"""Fitting a head to the frozen encoder, and cross-validating the fine-tuning that starts from it."""

import hashlib
import logging
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.base import Setup
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.least_change import Goal, Head, change_least, leads
from numbaformer.recipes.probe import fit_probe, read_out
from numbaformer.training import hyperparameters
from numbaformer.training.budget import warm_hold_decay
from numbaformer.training.examples import Examples
from numbaformer.training.loop import make_trainer, take_steps
from numbaformer.training.problem_types import Array, OneLabel, ProblemType, Regression
from numbaformer.training.settings import Settings
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

FOLDS = 5  # by default

_PROBED_ROWS = 4096  # fine-tuning soon overtakes a probe of more
_ENOUGH_HELD_OUT = 200  # rows, after which further folds would tell little more
_ENOUGH_TO_REPORT = 50  # rows, if the score is only shown, and decides nothing
_ENOUGH_TO_WIN = 100  # on which a clear lead ends cross-validation


class HeadFitting:
    def __init__(
        self,
        model: SequencePredictor,
        settings: Settings,
        setup: Setup,
        problem_type: ProblemType,
        hints: Sequence[Any],
    ) -> None:
        self.model, self.settings, self.setup = model, settings, setup
        self.problem_type, self.hints = problem_type, hints
        self.train, self.targets = setup.train, setup.train.targets or ()
        self.known = setup.known_labels(settings)
        self.order = np.random.default_rng([settings.seed, 3]).permutation(len(self.train))
        self._originals = np.arange(len(self.train))  # for each row, the one that it is a copy of, or itself
        self._features: dict[int, Array] = {}

    def run(self, findings: Findings) -> Outcome:
        """Leaves the model with its head. Each fold joins the `findings` as it ends."""
        head, outcome = self._head(self.order), findings.outcome or Outcome()
        if (self.settings.folds or 0) > 1 and not findings.outcome:
            folds = self._folds(self._distinct())
            outcome = self._cross_validate(folds, findings) if folds else self._unvalidated(head)
            log.info("Fine-tuning on all the rows." if outcome.tunes else "Keeping the encoder frozen.")
        self.model.head.load_weights(head._asdict())
        return outcome

    def _head(self, rows: Array) -> Head:
        head = Head(*(each.numpy() for each in self.model.head.parameters().values()))
        if self.settings.probe:
            return self._probe(self._sample(rows))
        if self.settings.from_ and isinstance(self.problem_type, Regression):
            return self._standardised(head, self._sample(rows))
        if 0 < self.known < self.problem_type.outputs:
            return self._with_new_labels(head, self._sample(rows))
        return head

    def _probe(self, rows: Array) -> Head:
        features, wanted = self._features_of(rows), self._wanted(rows)
        if self.hints:
            features = np.vstack([features, *read_out(self.model, self.hints, self.model.features)])
            wanted = np.vstack([wanted, np.eye(len(self.hints), dtype=bool)])
        weight, bias = fit_probe(features, wanted, self.problem_type)
        return Head(self.problem_type.softening * weight, self.problem_type.softening * bias)

    def _standardised(self, head: Head, rows: Array) -> Head:
        """A scorer keeps its head, on the scale of the standardised targets."""
        outputs = head.logits(self._features_of(rows))
        scale = 1 / max(1e-3, float(outputs.std()))
        return Head(scale * head.weight, scale * (head.bias - outputs.mean()))

    def _with_new_labels(self, head: Head, rows: Array) -> Head:
        """Only their rows are fitted."""
        features, wanted = self._features_of(rows), self._wanted(rows)
        is_exclusive = isinstance(self.problem_type, OneLabel)
        lead = np.median(leads(head.logits(features)[:, : self.known], is_exclusive))
        goal = Goal.to_learn(features, wanted, np.full(len(head.bias), lead), is_exclusive)
        is_old = ~wanted[:, self.known :].any(1)
        others = features[is_old] if is_old.any() else features
        return change_least(head, np.arange(self.known, len(head.bias)), goal, others)

    def _sample(self, rows: Array) -> Array:
        """No label is missing from it."""
        if len(rows) <= _PROBED_ROWS or not isinstance(self.targets[0], int):
            return rows[:_PROBED_ROWS]
        firsts = np.unique([self.targets[i] for i in rows.tolist()], return_index=True)[1]
        return np.asarray(rows[np.union1d(firsts, np.arange(_PROBED_ROWS))])

    def _unvalidated(self, head: Head) -> Outcome:
        """With nothing to show that fine-tuning gains, a probe is kept."""
        log.info("No row can be held out, since no label has two different ones, so there is no estimate.")
        result = self.problem_type.uncalibrated()
        if not (self.settings.probe and self.settings.keep_start):
            return Outcome(True, result)
        return Outcome(False, result._replace(scale=result.scale / self.problem_type.softening))

    def _cross_validate(self, folds: list[Array], findings: Findings) -> Outcome:
        heads = [self._head(self._without(held)) for held in folds]
        frozen = [head.logits(self._features_of(held)) for held, head in zip(folds, heads, strict=True)]
        for done, (held, head) in enumerate(zip(folds, heads, strict=True), 1):
            if len(findings.folds) < done:
                log.info(f"Cross-validating: fold {done} of {len(folds)} at most.")
                findings.folds.append(self._tuned_logits(held, head))
                findings.write()
            rows = sum(map(len, folds[:done]))
            if done == len(folds) or (self.settings.probe and rows >= _ENOUGH_TO_WIN):
                before, after = self._compare(folds, frozen, findings.folds[:done])
                if after.score > before.score + after.error:  # more folds would only confirm it
                    break

        rival = f"{before.score:.1f} with the encoder frozen and " if self.settings.probe else ""
        log.info(
            f"On {rows:,} held-out rows, {after.name} is {rival}{after.score:.1f} ± {after.error:.1f} "
            "fine-tuned."
        )
        if self.settings.keep_start and after.score < before.score:
            if self._is_clearly_better(before, after):
                return Outcome(False, before)
            log.info("That gap is within chance, and fine-tuning usually gains on a probe.")
        return Outcome(True, after)

    def _compare(
        self, folds: list[Array], frozen: list[Array], tuned: list[Array]
    ) -> tuple[ValidationResult, ValidationResult]:
        """The results before and after fine-tuning, on the folds that have been `tuned`."""
        unsoftened = 1 / self.problem_type.softening if self.settings.probe else 1.0
        return self._validated(folds, frozen[: len(tuned)], unsoftened), self._validated(folds, tuned, 1.0)

    def _validated(self, folds: list[Array], logits: list[Array], scale: float) -> ValidationResult:
        """`logits` are those of the first few folds. Calibration starts from `scale`."""
        wanted = self._wanted(np.concatenate(folds[: len(logits)]))
        result = self.problem_type.validate(scale * np.vstack(logits), wanted)
        return result._replace(scale=scale * result.scale)

    def _is_clearly_better(self, frozen: ValidationResult, tuned: ValidationResult) -> bool:
        return tuned.score < frozen.score - 2 * frozen.error

    def _tuned_logits(self, held: Array, head: Head) -> Array:
        """From the model tuned on the other rows. The model ends as it began."""
        start = {each: each.numpy() for each in self.model.parameters().values() if each.trainable}
        self.model.head.load_weights(head._asdict())
        self._fine_tune(self.train.among(self._without(held)))
        logits = np.vstack(read_out(self.model, self.train.among(held).inputs, self.model.logits))
        self.after_fold(held)
        for parameter, values in start.items():
            parameter.assign(values)
        return logits

    def after_fold(self, held: Array) -> None:
        """A subclass may measure the model here, as it has been tuned without these rows."""

    def _without(self, held: Array) -> Array:
        """The rows that are neither held out nor a copy of one that is."""
        return np.asarray(self.order[~np.isin(self._originals[self.order], held)])

    def _distinct(self) -> Array:
        """The rows that may be held out: no copy of an earlier one, and none that is just a label's name."""

        def words(ids: Any) -> str:
            if self.setup.tokenizer is None:
                return hashlib.sha256(np.asarray(ids).tobytes()).hexdigest()
            text = self.setup.tokenizer.decode(ids).casefold()
            return re.sub(r"[\s_.,!?]", "", text) or str(list(ids))

        firsts = dict.fromkeys(map(words, self.hints), -1)
        for row in self.order.tolist():
            self._originals[row] = firsts.setdefault(words(self.train.inputs[row]), row)
        return np.asarray(self.order[self._originals[self.order] == self.order])

    def _folds(self, order: Array) -> list[Array]:
        """Stratified, and only as many as give enough held-out rows. A label's only row is never held out."""
        count = self.settings.folds or 0
        if isinstance(self.targets[0], int):
            labels = np.array([self.targets[i] for i in order.tolist()], int)
            recurs = np.bincount(labels)[labels] > 1
            order = order[recurs][np.argsort(labels[recurs], kind="stable")]
        if len(order) < 2:
            return []
        folds = [order[first::count] for first in range(min(count, len(order)))]
        only_reports = isinstance(self.problem_type, Regression) and not self.settings.keep_start
        enough = _ENOUGH_TO_REPORT if only_reports else _ENOUGH_HELD_OUT
        return folds[: math.ceil(enough / len(folds[0]))]

    def _fine_tune(self, examples: Examples) -> None:
        """As the run itself will, but for as many steps as these rows take."""
        settings = self.settings
        epochs = settings.epochs or hyperparameters.tuning_epochs(len(self.train))
        steps = epochs * examples.steps_per_epoch(settings)
        warmup = min(settings.warmup or 0, steps // 2)
        trainer = make_trainer(self.model, settings, self.setup.loss)
        trainer.optimiser.schedule = partial(warm_hold_decay, warmup, settings.hold or 0.0, steps)
        take_steps(trainer, examples.updates(settings), steps)

    def _wanted(self, rows: Array) -> Array:
        return self.problem_type.dense([self.targets[i] for i in rows.tolist()])

    def _features_of(self, rows: Array) -> Array:
        """Of the encoder as it started. Each row's are computed once."""
        new = [i for i in rows.tolist() if i not in self._features]
        found = read_out(self.model, [self.train.inputs[i] for i in new], self.model.features)
        self._features.update(zip(new, found, strict=True))
        return np.vstack([self._features[i] for i in rows.tolist()])
