"""The training loop. A run, a fold of cross-validation and any recipe all take their steps here."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple, SupportsFloat

from numbaformer.core.loss import Loss
from numbaformer.losses import LossFunction
from numbaformer.models import Model
from numbaformer.training.distributed.data_parallel import ParallelTrainer
from numbaformer.training.distributed.ranks import Ranks
from numbaformer.training.examples import Batch
from numbaformer.training.optimiser import AdamW
from numbaformer.training.profile import Profile
from numbaformer.training.sampled_softmax import Sampler
from numbaformer.training.settings import Settings
from numbaformer.training.trainer import Trainer


class Step(NamedTuple):
    """An update that has been launched. Reading its loss or its gradient's norm waits for the device."""

    loss: Loss
    norm: SupportsFloat | None
    rate: float
    tokens: int


def make_trainer(
    model: Model, settings: Settings, loss: LossFunction | None = None, ranks: Ranks | None = None
) -> Trainer:
    kind = partial(ParallelTrainer, ranks) if ranks and ranks.size > 1 else Trainer
    return kind(
        model,
        AdamW(settings.lr or 0.0, (0.9, 0.98), weight_decay=settings.weight_decay or 0.0),
        loss=loss,
        clip_norm=settings.clip_norm,
        label_smoothing=settings.label_smoothing or 0.0,
        precision=settings.precision,
        device=settings.device,
        seed=settings.seed,
    )


def take_steps(
    trainer: Trainer,
    updates: Iterator[list[Batch]],
    steps: int | None = None,
    *,
    after_step: Callable[[Step], bool] = lambda _: True,
    sampler: Sampler | None = None,
    profile: Profile | None = None,
) -> None:
    """Take that many steps, or go on for as long as `after_step` returns True."""
    optimiser = trainer.optimiser
    for taken in count() if steps is None else range(steps):
        with profile if profile and taken else nullcontext():  # the first step compiles the kernels
            batches = next(updates)
            candidates = sampler.draw(optimiser.steps, batches) if sampler else None
            loss = trainer.accumulate([(batch.inputs, batch.targets) for batch in batches], candidates)
        tokens = sum(batch.tokens for batch in batches)
        if not after_step(Step(loss, optimiser.pending_norm, optimiser.rate, tokens)):
            return
