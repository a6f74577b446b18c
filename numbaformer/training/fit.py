"""A whole training run: its budget, its validations, and keeping its best model."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from numbaformer.core.loss import Loss
from numbaformer.core.tensor_files import Pending, pending_weights
from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.training import records
from numbaformer.training.budget import Budget
from numbaformer.training.display import Display
from numbaformer.training.distributed.data_parallel import ParallelTrainer
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.examples import Examples
from numbaformer.training.objectives import Verdict
from numbaformer.training.optimiser import AdamW
from numbaformer.training.profile import Profile
from numbaformer.training.sampled_softmax import Sampler
from numbaformer.training.settings import Settings
from numbaformer.training.trainer import Trainer

log = logging.getLogger(__name__)

_SHOWN_STEPS = 50  # the loss that is shown is the mean of the latest so many
_SECONDS_BETWEEN_READS = 0.25  # reading a loss waits for the device, so several are read at once
_STEPS_BETWEEN_VALIDATIONS = 20, 2000  # once an epoch, within these bounds
_STEPS_BETWEEN_SAVES = 200, 2000  # with no validation data
_LEAST_IMPROVEMENT = 1e-3  # nats a prediction, or points of a score; less does not renew the patience
_PATIENCE = 5
_MOST_SKIPPED = 10  # steps in a row
_HEAD = "head.weight", "head.bias"


def make_trainer(model: Model, settings: Settings, ranks: Ranks | None = None) -> Trainer:
    return (partial(ParallelTrainer, ranks) if ranks and ranks.size > 1 else Trainer)(
        model,
        AdamW(settings.lr or 0.0, (0.9, 0.98), weight_decay=settings.weight_decay or 0.0),
        clip_norm=settings.clip_norm,
        label_smoothing=settings.label_smoothing or 0.0,
        precision=settings.precision,
        device=settings.device,
        seed=settings.seed,
    )


class Fit:
    """A run in `folder`, from its checkpoint if it has one. Making one writes nothing.

    The best model is the one with the lowest validation loss, or else the one that `selection_metric` scores
    highest. Every one of the `ranks` makes the same calls and keeps the same state, and rank 0 alone
    writes.
    """

    cross_validated: Verdict | None = None  # stands in for validation, when every row is trained on
    tunes = True  # False if a recipe has found the starting model to be the best

    def __init__(
        self,
        model: Model,
        train: Examples,
        valid: Examples,
        settings: Settings,
        folder: Path,
        selection_metric: Callable[[], Verdict | tuple[str, float]] | None = None,
        ranks: Ranks | None = None,
        store: records.Store | None = None,
        data_digest: str = "",
    ) -> None:
        if settings.lr is None or settings.warmup is None:
            raise InputError("a run needs lr and warmup")
        self.train, self.valid, self.settings, self.folder = train, valid, settings, folder
        self.steps_per_epoch = train.steps_per_epoch(settings)
        self.patience = settings.patience or (math.inf if settings.has_budget else _PATIENCE)
        self.warmup, self.selection_metric = settings.warmup, selection_metric
        fewest, most = _STEPS_BETWEEN_VALIDATIONS if len(valid) else _STEPS_BETWEEN_SAVES
        self.interval = min(most, math.ceil(fewest / self.steps_per_epoch) * self.steps_per_epoch)
        self.ranks = ranks or Ranks()
        self.writes = self.ranks.rank == 0
        self.trainer = make_trainer(model, settings, self.ranks)
        self.store = store or records.WeightsFile(folder, model)
        self.trainer.stored, self.trainer.shares_prefix = self.store.stored, bool(train.shared)
        count, vocab_size = settings.sampled_softmax, model.config.vocab_size
        self.sampler = Sampler(train, vocab_size, count, settings.seed) if count else None
        self.state = records.load_checkpoint(folder, self.trainer, data_digest)
        closing = self.steps_per_epoch * int(valid.tokens.sum()) // max(1, 3 * int(train.tokens.sum()))
        self.budget = Budget(settings, self.steps_per_epoch, self.warmup, closing, self.state)
        self.trainer.optimiser.schedule = self.budget.rate
        self.saved_step = self.state.step
        self._unread: list[tuple[Loss, SupportsFloat | None, float, int]] = []  # loss, norm, rate, tokens
        self._recent: deque[tuple[float, int]] = deque(maxlen=_SHOWN_STEPS)  # their loss and tokens
        self._pace = [0.0, 0.0]  # fading sums of tokens and seconds
        self._untimed_step = self.state.step + 1  # the first in this process, after which the clock starts

    def run(self, display: Display, signals: list[int]) -> None:
        """Train until the budget or the patience runs out, and leave the model with its best weights.

        If a signal appears in any rank's `signals`, all note it, finish the step, save and return.
        """
        state, save_every = self.state, self.settings.save_every
        if state.step:
            display.note(f"Resuming after step {state.step}.")
        if self.writes:
            records.rewind_history(self.folder, state.step)
        if self.tunes:
            keeps_start = not state.step and self.settings.keep_start and len(self.valid) > 0
        else:
            keeps_start = self.ranks.gathered(not self.store.path.exists())[0]
        if keeps_start and (scores := self._validate()):
            display.note(f"{'Before' if self.tunes else 'Without'} fine-tuning{self._shown(scores)}")
        updates = self.train.updates(self.settings, state.step)
        profile = Profile(self.settings.device, self.settings.precision) if self.settings.profile else None
        origin = last_read = None  # the clock starts after the first step, which compiles the kernels
        while not self.is_over():
            with profile if profile and last_read else nullcontext():
                batches = next(updates)
                candidates = self.sampler.draw(state.step, batches) if self.sampler else None
                loss = self.trainer.accumulate([(each.inputs, each.targets) for each in batches], candidates)
            optimiser = self.trainer.optimiser
            self._unread.append(
                (loss, optimiser.pending_norm, optimiser.rate, sum(b.tokens for b in batches))
            )
            now = time.monotonic()
            origin, last_read = origin or now - state.seconds, last_read or now
            own = now - origin, now - last_read > _SECONDS_BETWEEN_READS, max(signals, default=0)
            state.seconds, due, signal = map(max, zip(*self.ranks.gathered(own), strict=True))
            state.step += 1
            self.budget.plan()
            validating = state.step % self.interval == 0 or self.is_over()
            stopping = bool(signal) and not self.is_over()
            saving = validating or stopping or (save_every is not None and state.step % save_every == 0)
            if saving or due:
                self._record(display, last_read, validating)
                if saving:
                    self.save()
                last_read = time.monotonic()
            if stopping:
                signals.append(signal)
                display.report(
                    f"Stopped after step {state.step}. The same command with --resume goes on from there."
                )
                return
        if state.stale >= self.patience:
            display.note(f"Stopped: {state.stale} validations in a row brought no improvement.")
        if profile:
            display.report(f"Every step but the first, without validation:\n{profile}")
        self.ranks.gathered(None)  # the best weights are on the disk
        self.store.restore()
        if not self.tunes:
            return display.note(f"Kept the model, with its encoder unchanged, in {self.folder}.")
        whose = f", whose validation loss is {state.best_loss:.3f}," if len(self.valid) else ""
        which = f"of step {state.best_step} of {state.step}" if state.best_step else "from before fine-tuning"
        display.note(f"Kept the model {which}{whose} in {self.folder}.")

    def save(self) -> None:
        """Write the checkpoint."""
        if self.writes:
            records.save_checkpoint(self.folder, self.trainer, self.state)
        self.saved_step = self.state.step

    def is_over(self) -> bool:
        return self.budget.progress() == 1 or self.state.stale >= self.patience or not self.tunes

    def _shown(self, scores: dict[str, float]) -> str:
        others = "".join(f", {name} {value:.1f}" for name, value in scores.items() if name != "loss")
        best = " (best)" if self.state.best_step == self.state.step else ""
        return f"  validation {scores['loss']:.3f}{others}{best}" if scores else ""

    def _record(self, display: Display, since: float, validating: bool) -> None:
        state, history = self.state, list[dict[str, Any]]()
        for step, (loss, norm, rate, count) in enumerate(self._unread, state.step - len(self._unread) + 1):
            epoch = (step - 1) // self.steps_per_epoch + 1
            value = float(loss) if math.isfinite(float(norm or 0)) else math.nan
            state.skipped = 0 if math.isfinite(value) else state.skipped + 1
            if state.skipped == _MOST_SKIPPED:
                raise self._diverged(
                    f"{_MOST_SKIPPED} steps in a row, up to step {step}, had no finite gradient"
                )
            if state.skipped:
                log.warning(f"Step {step} was skipped: its loss or its gradient is not finite.")
            history.append(
                {
                    "step": step,
                    "epoch": epoch,
                    "loss": None if state.skipped else value,
                    "lr": rate,
                    "tokens": count,
                }
            )
        self._unread.clear()
        recent = self._recent
        recent.extend((record["loss"], record["tokens"]) for record in history if record["loss"] is not None)
        mean = sum(loss * count for loss, count in recent) / (sum(count for _, count in recent) or math.nan)
        timed = sum(record["tokens"] for record in history if record["step"] != self._untimed_step)
        latest = timed, time.monotonic() - since
        tokens, seconds = self._pace = [0.8 * old + new for old, new in zip(self._pace, latest, strict=True)]
        speed = tokens / seconds if seconds else 0.0
        display.update(state.step, mean, speed, state.seconds, self.budget.progress())
        if validating:
            scores = self._validate()
            history[-1] |= {f"valid_{name}": value for name, value in scores.items()}
            display.note(f"epoch {history[-1]['epoch']}  {display.status}{self._shown(scores)}")
        if self.writes:
            records.append_history(self.folder, history, state)

    def _validate(self) -> dict[str, float]:
        """Keeps the model if it is the best so far. With no validation data, the latest is."""
        state = self.state
        self.trainer.trim()
        if not len(self.valid):
            self._keep(self.cross_validated or Verdict("", 0.0))
            return {}
        batches = list(islice(self.valid.batches(self.settings), self.ranks.rank, None, self.ranks.size))
        losses = [self.trainer.evaluate(batch.inputs, batch.targets) for batch in batches]
        summed = sum(float(loss) * batch.predictions for loss, batch in zip(losses, batches, strict=True))
        summed = sum(self.ranks.gathered(summed))
        if not math.isfinite(mean := summed / max(1, int(self.valid.predictions.sum()))):
            raise self._diverged(f"the validation loss became {mean} at step {state.step}")
        verdict = Verdict(*self.selection_metric()) if self.selection_metric else Verdict("loss", mean)
        merit = verdict.score if self.selection_metric else -mean
        # A score moves in steps, so while it stands still the loss decides.
        gain = merit - state.best_merit or state.best_loss - mean
        state.stale = 0 if gain > _LEAST_IMPROVEMENT or state.step <= self.warmup else state.stale + 1
        # As its rate falls a model goes on improving, so a deficit that may be chance is not held against it.
        if gain > 0 or (self.settings.has_budget and merit > state.best_merit - verdict.error):
            state.best_loss, state.best_merit = mean, max(merit, state.best_merit)
            self._keep(verdict)
        return {"loss": mean, verdict.name: verdict.score}

    def _keep(self, verdict: Verdict) -> None:
        """Write the weights, with the head calibrated. Training goes on from those that it had."""
        self.state.best_step, weights = self.state.step, pending_weights(self.store.stored)
        if verdict.scale != 1 or np.any(verdict.shift):
            weight, bias = (weights[name].read() * verdict.scale for name in _HEAD)
            calibrated = zip(_HEAD, (weight, bias + verdict.shift), strict=True)
            weights |= {name: Pending(values.shape, values.copy) for name, values in calibrated}
        if self.writes:
            self.store.write(weights)

    def _diverged(self, how: str) -> InputError:
        return InputError(f"{how}: try an --lr below {self.settings.lr:g}, or a longer --warmup")
