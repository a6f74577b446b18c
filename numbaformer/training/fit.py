"""A whole training run: its budget, its validations, and keeping its best model."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from numbaformer.core.tensor_files import Pending, pending_weights
from numbaformer.errors import InputError
from numbaformer.training import records
from numbaformer.training.budget import Budget
from numbaformer.training.display import RESUME_ADVICE, Display
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.examples import Examples
from numbaformer.training.loop import Step, take_steps
from numbaformer.training.profile import Profile
from numbaformer.training.sampled_softmax import Sampler
from numbaformer.training.settings import Settings
from numbaformer.training.trainer import Trainer
from numbaformer.training.validation import ValidationResult

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_READS = 0.25  # reading a loss waits for the device, so several are read at once
_STEPS_BETWEEN_VALIDATIONS = 20, 2000  # once an epoch, within these bounds
_STEPS_BETWEEN_SAVES = 200, 2000  # with no validation data
_LEAST_IMPROVEMENT = 1e-3  # nats a prediction, or points of a score; less does not renew the patience
_PATIENCE = 5
_MOST_SKIPPED = 10  # steps in a row


class Fit:
    """A run in the `store`'s folder, from its checkpoint if it has one. Making one writes nothing.

    The best model is the one with the lowest validation loss, or else the one that `selection_metric` scores
    highest. Every one of the `ranks` makes the same calls and keeps the same state, and rank 0 alone writes.
    """

    selection_metric: Callable[[], ValidationResult] | None = None
    cross_validated: ValidationResult | None = None  # stands in for validation, when every row is trained on
    tunes = True  # False if a recipe has found the starting model to be the best
    callback: records.Callback | None = None

    def __init__(
        self,
        trainer: Trainer,
        train: Examples,
        valid: Examples,
        settings: Settings,
        store: records.Store,
        ranks: Ranks,
        data_digest: str,
    ) -> None:
        self.trainer, self.train, self.valid, self.settings = trainer, train, valid, settings
        self.store, self.ranks, self.writes = store, ranks, ranks.rank == 0
        self.folder: Path = store.path.parent
        self.steps_per_epoch = train.steps_per_epoch(settings)
        self.patience = settings.patience or (math.inf if settings.has_budget else _PATIENCE)
        fewest, most = _STEPS_BETWEEN_VALIDATIONS if len(valid) else _STEPS_BETWEEN_SAVES
        self.interval = min(most, math.ceil(fewest / self.steps_per_epoch) * self.steps_per_epoch)

        trainer.stored, trainer.shares_prefix = store.stored, bool(train.shared)
        self.state = records.load_checkpoint(self.folder, trainer, data_digest)
        self.saved_step = self.state.step
        # A token takes about a third as long in validation as in training.
        closing = self.steps_per_epoch * int(valid.tokens.sum()) // max(1, 3 * int(train.tokens.sum()))
        self.budget = Budget(settings, self.steps_per_epoch, closing, self.state)
        trainer.optimiser.schedule = self.budget.rate

        self._unread: list[Step] = []
        self._untimed_step = self.state.step + 1  # the first in this process, which compiles the kernels
        self._started = self._last_read = 0.0  # by the clock, which starts after that step

    def run(self, display: Display, signals: list[int]) -> None:
        """Train until the budget or the patience runs out, and leave the model with its best weights.

        If a signal appears in any rank's `signals`, all note it, finish the step, save and return.
        """
        state, settings = self.state, self.settings
        if state.step:
            display.note(f"Resuming after step {state.step}.")
        if self.writes:
            records.rewind_history(self.folder, state.step)
        if self._starts_as_the_best() and (scores := self._validate()):
            display.note(f"{'Before' if self.tunes else 'Without'} fine-tuning{self._shown(scores)}")

        profile = Profile(settings.device, settings.precision) if settings.profile else None
        if not self.is_over():
            updates = self.train.updates(settings, state.step)
            after_step = partial(self._after_step, display, signals)
            take_steps(self.trainer, updates, after_step=after_step, sampler=self._sampler(), profile=profile)
        if not self.is_over():
            display.report(f"Stopped after step {state.step}. {RESUME_ADVICE}")
            return

        if state.stale >= self.patience:
            display.note(f"Stopped: {state.stale} validations in a row brought no improvement.")
        if profile:
            display.report(f"Every step but the first, without validation:\n{profile}")
        self.ranks.gathered(None)  # the best weights are on the disk
        self.store.restore()
        display.note(f"Kept the model{self._which_is_kept()} in {self.folder}.")

    def save(self) -> None:
        """Write the checkpoint."""
        if self.writes:
            records.save_checkpoint(self.folder, self.trainer, self.state)
        self.saved_step = self.state.step

    def is_over(self) -> bool:
        return self.budget.progress() == 1 or self.state.stale >= self.patience or not self.tunes

    def _starts_as_the_best(self) -> bool:
        """Whether to validate and store the model before any step."""
        if self.tunes:
            return bool(self.settings.keep_start) and not self.state.step and len(self.valid) > 0
        return self.ranks.gathered(not self.store.path.exists())[0]

    def _sampler(self) -> Sampler | None:
        if not (count := self.settings.sampled_softmax):
            return None
        return Sampler(self.train, self.trainer.model.config.vocab_size, count, self.settings.seed)

    def _after_step(self, display: Display, signals: list[int], step: Step) -> bool:
        """Record, validate and save, if it is time to. Returns whether to go on."""
        state, now = self.state, time.monotonic()
        state.step += 1
        self._unread.append(step)
        if state.step == self._untimed_step:
            self._started, self._last_read = now - state.seconds, now

        # Ranks must act alike, so each goes by the slowest clock, and by a signal to any of them.
        own = now - self._started, now - self._last_read > _SECONDS_BETWEEN_READS, max(signals, default=0)
        state.seconds, is_read_due, signal = map(max, zip(*self.ranks.gathered(own), strict=True))
        self.budget.plan()

        validates = state.step % self.interval == 0 or self.is_over()
        is_stopped = bool(signal) and not self.is_over()
        is_save_due = self.settings.save_every is not None and state.step % self.settings.save_every == 0
        saves = validates or is_stopped or is_save_due
        if saves or is_read_due:
            history = self._record(display, validates)
            if saves:
                self.save()
            if self.callback and self.writes:  # after the save, so that its error loses nothing
                for record in history:
                    self.callback(dict(record))
            self._last_read = time.monotonic()
        if is_stopped:
            signals.append(signal)
        return not (is_stopped or self.is_over())

    def _record(self, display: Display, validates: bool) -> list[dict[str, Any]]:
        """Read the steps that have been taken since the last call, and add them to the history."""
        state = self.state
        first = state.step - len(self._unread) + 1
        history = [self._read(number, step) for number, step in enumerate(self._unread, first)]
        self._unread.clear()

        timed_tokens = sum(record["tokens"] for record in history if record["step"] != self._untimed_step)
        display.measure(history, timed_tokens, time.monotonic() - self._last_read)
        display.update(state.step, state.seconds, self.budget.progress())
        if validates:
            scores = self._validate()
            history[-1] |= {f"valid_{name}": value for name, value in scores.items()}
            display.note(f"epoch {history[-1]['epoch']}  {display.status}{self._shown(scores)}")
        if self.writes:
            records.append_history(self.folder, history, state)
        return history

    def _read(self, number: int, step: Step) -> dict[str, Any]:
        """The step's line of the history."""
        is_finite = math.isfinite(float(step.norm or 0)) and math.isfinite(float(step.loss))
        self.state.skipped = 0 if is_finite else self.state.skipped + 1
        if self.state.skipped == _MOST_SKIPPED:
            raise self._diverged(
                f"{_MOST_SKIPPED} steps in a row, up to step {number}, had no finite gradient"
            )
        if not is_finite:
            log.warning(f"Step {number} was skipped: its loss or its gradient is not finite.")
        epoch = (number - 1) // self.steps_per_epoch + 1
        loss = float(step.loss) if is_finite else None
        return {"step": number, "epoch": epoch, "loss": loss, "lr": step.rate, "tokens": step.tokens}

    def _validate(self) -> dict[str, float]:
        """Keeps the model if it is the best so far. With no validation data, the latest is."""
        state = self.state
        self.trainer.trim()
        if not len(self.valid):
            self._keep(self.cross_validated or ValidationResult())
            return {}
        loss = self._validation_loss()
        result = self.selection_metric() if self.selection_metric else ValidationResult("loss", loss)
        score = result.score if self.selection_metric else -loss

        # A score moves in steps, so while it stands still the loss decides.
        gain = state.best_loss - loss if score == state.best_score else score - state.best_score
        has_improved = gain > _LEAST_IMPROVEMENT or state.step <= self.budget.warmup
        state.stale = 0 if has_improved else state.stale + 1
        # As its rate falls a model goes on improving, so a deficit that may be chance is not held against it.
        if gain > 0 or (self.settings.has_budget and score > state.best_score - result.error):
            state.best_loss, state.best_score = loss, max(score, state.best_score)
            self._keep(result)
        return {"loss": loss, result.name: result.score}

    def _validation_loss(self) -> float:
        """The mean over every prediction. The ranks share the batches."""
        batches = list(islice(self.valid.batches(self.settings), self.ranks.rank, None, self.ranks.size))
        losses = [self.trainer.evaluate(batch.inputs, batch.targets) for batch in batches]
        own = sum(float(loss) * batch.predictions for loss, batch in zip(losses, batches, strict=True))
        mean = sum(self.ranks.gathered(own)) / max(1, int(self.valid.predictions.sum()))
        if not math.isfinite(mean):
            raise self._diverged(f"the validation loss became {mean} at step {self.state.step}")
        return mean

    def _keep(self, result: ValidationResult) -> None:
        """Write the weights, with the head calibrated. Training goes on from those that it had."""
        self.state.best_step = self.state.step
        weights = pending_weights(self.store.stored)
        if result.scale != 1 or np.any(result.shift):
            weight = weights["head.weight"].read() * result.scale
            bias = weights["head.bias"].read() * result.scale + result.shift
            weights["head.weight"] = Pending(weight.shape, weight.copy)
            weights["head.bias"] = Pending(bias.shape, bias.copy)
        if self.writes:
            self.store.write(weights)

    def _shown(self, scores: dict[str, float]) -> str:
        others = "".join(f", {name} {value:.1f}" for name, value in scores.items() if name != "loss")
        best = " (best)" if self.state.best_step == self.state.step else ""
        return f"  validation {scores['loss']:.3f}{others}{best}" if scores else ""

    def _which_is_kept(self) -> str:
        state = self.state
        if not self.tunes:
            return ", with its encoder unchanged,"
        which = " from before fine-tuning"
        if state.best_step:
            which = f" of step {state.best_step} of {state.step}"
        return f"{which}, whose validation loss is {state.best_loss:.3f}," if len(self.valid) else which

    def _diverged(self, how: str) -> InputError:
        return InputError(f"{how}: try an --lr below {self.settings.lr:g}, or a longer --warmup")
