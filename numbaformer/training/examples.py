"""A data set as token ids, and the order in which a run meets it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.text.batching import batch_at_random
from numbaformer.training.settings import Settings


class Batch(NamedTuple):
    inputs: list[NDArray[np.int32]]
    targets: list[Any] | None
    predictions: int


@dataclass(frozen=True)
class Examples:
    """The arguments of `Trainer.step`, for a whole data set."""

    inputs: Sequence[NDArray[np.int32]]
    targets: Sequence[Any] | None
    predictions: NDArray[np.int64]  # how many each example's loss sums over

    def __len__(self) -> int:
        return len(self.inputs)

    def batches(self, settings: Settings, epoch: int = 0) -> Iterator[Batch]:
        """Every example once, in an order that the seed and the epoch fix."""
        for rows in self._groups(settings, epoch):
            chosen = rows.tolist()
            targets = None if self.targets is None else [self.targets[i] for i in chosen]
            yield Batch([self.inputs[i] for i in chosen], targets, int(self.predictions[rows].sum()))

    def steps_per_epoch(self, settings: Settings) -> int:
        return -(-len(self._groups(settings, 0)) // settings.accumulate)

    def updates(self, settings: Settings, done: int = 0) -> Iterator[list[Batch]]:
        """The batches of each step after the first `done`, without end. The seed alone fixes them."""
        first_epoch, skipped = divmod(done, self.steps_per_epoch(settings))
        for epoch in count(first_epoch):
            batches = list(self.batches(settings, epoch))
            for start in range(skipped * settings.accumulate, len(batches), settings.accumulate):
                yield batches[start : start + settings.accumulate]
            skipped = 0

    def digest(self) -> str:
        """Changes if any id does."""
        digest = hashlib.sha256()
        for values in (*self.inputs, *(self.targets or ())):
            digest.update(np.asarray(values, "<i4").tobytes() + b"\xff" * 4)
        return digest.hexdigest()

    def _groups(self, settings: Settings, epoch: int) -> list[NDArray[np.int64]]:
        generator = np.random.default_rng([settings.seed, epoch])
        return batch_at_random(
            self.predictions, generator, tokens=settings.batch_tokens, rows=settings.batch_size
        )
