"""What a classifier or a scorer does before its first step: fit its head, and cross-validate on few rows."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbaformer.data.batching import batch_by_length
from numbaformer.inference.engine import NativeEngine
from numbaformer.models.encoder import SequencePredictor
from numbaformer.recipes.findings import Findings, Outcome
from numbaformer.recipes.least_change import Goal, Head, change_least, leads
from numbaformer.recipes.probe import features_of, fit_probe
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training import recipe
from numbaformer.training.budget import Budget
from numbaformer.training.examples import Examples
from numbaformer.training.fit import make_trainer
from numbaformer.training.objectives import Array, Number, Objective, OneLabel, Verdict
from numbaformer.training.records import TrainingState
from numbaformer.training.settings import Settings

log = logging.getLogger(__name__)

_PROBED_ROWS = 4096  # fine-tuning soon overtakes a probe of more
_ENOUGH_HELD_OUT = 200  # rows, after which further folds would tell little more
_ENOUGH_TO_REPORT = 50  # where they choose nothing and calibrate nothing
_ENOUGH_TO_WIN = 100  # on which a clear lead ends cross-validation
_GOOD = 80  # a probe's score


class HeadFitting:
    """`hints` has a sequence for each label, such as its name, which the probe learns as one more row.

    The head has a base model's rows for its first `known` labels.
    """

    def __init__(
        self,
        model: SequencePredictor,
        train: Examples,
        objective: Objective,
        hints: Sequence[Any],
        known: int,
        settings: Settings,
    ) -> None:
        self.model, self.train, self.objective, self.settings = model, train, objective, settings
        self.hints, self.known, self.targets = hints, known, train.targets or ()
        self.order = np.random.default_rng([settings.seed, 3]).permutation(len(train))
        self._originals = np.arange(len(train))  # for each row, the one that it is a copy of, or itself
        self._features: dict[int, Array] = {}

    def run(self, tokenizer: Tokenizer, findings: Findings, save: Callable[[], None]) -> Outcome:
        """Leaves the model with its head. Each fold joins the `findings`, and then `save` is called."""
        head, outcome = self._head(self.order), findings.outcome or Outcome()
        if (self.settings.folds or 0) > 1 and not findings.outcome:
            folds = self._folds(self._distinct(tokenizer) if findings.groups_copies else self.order)
            outcome = self._cross_validate(folds, findings.folds, save) if folds else self._unvalidated(head)
            log.info("Fine-tuning on all the rows." if outcome.tunes else "Keeping the encoder frozen.")
        self.model.head.load_weights(head._asdict())
        return outcome

    def _head(self, rows: Array) -> Head:
        head = Head(*(each.numpy() for each in self.model.head.parameters().values()))
        if self.settings.probe:
            return self._probe(self._sample(rows))
        if self.settings.from_ and isinstance(self.objective, Number):
            return self._standardised(head, self._sample(rows))
        if 0 < self.known < self.objective.outputs:
            return self._with_new_labels(head, self._sample(rows))
        return head

    def _probe(self, rows: Array) -> Head:
        features, wanted = self._features_of(rows), self._wanted(rows)
        if self.hints:
            features = np.vstack([features, features_of(self.model, self.hints)])
            wanted = np.vstack([wanted, np.eye(len(self.hints), dtype=bool)])
        weight, bias = fit_probe(features, wanted, self.objective)
        return Head(self.objective.softening * weight, self.objective.softening * bias)

    def _standardised(self, head: Head, rows: Array) -> Head:
        """A scorer keeps its head, on the scale of the standardised targets."""
        outputs = head.logits(self._features_of(rows))
        scale = 1 / max(1e-3, float(outputs.std()))
        return Head(scale * head.weight, scale * (head.bias - outputs.mean()))

    def _with_new_labels(self, head: Head, rows: Array) -> Head:
        """Only their rows are fitted."""
        features, wanted = self._features_of(rows), self._wanted(rows)
        is_exclusive = isinstance(self.objective, OneLabel)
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
        verdict = self.objective.uncalibrated()
        if not (self.settings.probe and self.settings.keep_start):
            return Outcome(True, verdict)
        logits = head.logits(self._features_of(self._sample(self.order)))
        return Outcome(
            False, verdict._replace(scale=verdict.scale * self.objective.usual_scale(logits, logits))
        )

    def _cross_validate(self, folds: list[Array], found: list[Array], save: Callable[[], None]) -> Outcome:
        """`found` has the logits of the folds that have been fine-tuned so far."""
        heads = [self._head(self._without(held)) for held in folds]
        frozen = [head.logits(self._features_of(held)) for held, head in zip(folds, heads, strict=True)]
        is_good = self._judged(frozen, frozen, folds).score >= _GOOD

        tuned: list[Array] = []
        for held, head in zip(folds, heads, strict=True):
            if len(tuned) == len(found):
                log.info(f"Cross-validating: fold {len(tuned) + 1} of {len(folds)} at most.")
                found.append(self._tuned_logits(held, head))
                save()
            tuned.append(found[len(tuned)])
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
                return Outcome(False, before)
            log.info("That gap is within chance, and fine-tuning usually gains on such a probe.")
        # A fold takes fewer steps than the run will, so its logits are smaller.
        shorter = (1 - len(folds[0]) / len(self.train)) ** self.objective.growth
        return Outcome(True, after._replace(scale=shorter * after.scale))

    def _tuned_logits(self, held: Array, head: Head) -> Array:
        """From the model tuned on the other rows. The model ends as it began."""
        start = {each: each.numpy() for each in self.model.parameters().values() if each.trainable}
        self.model.head.load_weights(head._asdict())
        self._fine_tune(self.train.among(self._without(held)))
        logits = self._logits(held)
        for parameter, values in start.items():
            parameter.assign(values)
        return logits

    def _without(self, held: Array) -> Array:
        """The rows that are neither held out nor a copy of one that is."""
        return np.asarray(self.order[~np.isin(self._originals[self.order], held)])

    def _distinct(self, tokenizer: Tokenizer) -> Array:
        """The rows that may be held out: no copy of an earlier one, and none that is just a label's name."""

        def words(ids: Any) -> str:
            text = tokenizer.decode(ids).casefold()
            return re.sub(r"[\s_.,!?]", "", text) or str(list(ids))

        firsts = dict.fromkeys(map(words, self.hints), -1)
        for row in self.order.tolist():
            self._originals[row] = firsts.setdefault(words(self.train.inputs[row]), row)
        return np.asarray(self.order[self._originals[self.order] == self.order])

    def _judged(self, logits: list[Array], frozen: list[Array], folds: list[Array]) -> Verdict:
        """`logits` are those of the first few folds."""
        found, probed = np.vstack(logits), np.vstack(frozen[: len(logits)])
        usual = self.objective.usual_scale(found, probed) if self.settings.probe else 1.0
        verdict = self.objective.judge(usual * found, self._wanted(np.concatenate(folds[: len(logits)])))
        return verdict._replace(scale=usual * verdict.scale)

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
