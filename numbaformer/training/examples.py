"""A data set as a model's inputs and targets, and the order in which a run meets it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.batching import batch_at_random
from numbaformer.data.packed import Packed
from numbaformer.training.settings import Hyperparameters


class Batch(NamedTuple):
    inputs: list[Any]
    targets: list[Any] | None
    predictions: int
    tokens: int


@dataclass(frozen=True)
class Examples:
    """The arguments of `Trainer.step`, for a whole data set."""

    inputs: Sequence[Any]
    targets: Sequence[Any] | None
    predictions: NDArray[np.int64]  # how many each example's loss sums over
    tokens: NDArray[np.int64]  # how many it counts as in a batch: those written, or those an encoder reads
    shared: int = field(kw_only=True, default=0)  # how many begin every example, and are read once a batch

    def __len__(self) -> int:
        return len(self.inputs)

    def among(self, rows: NDArray[np.int64]) -> "Examples":
        inputs = [self.inputs[i] for i in rows.tolist()]
        targets = None if self.targets is None else [self.targets[i] for i in rows.tolist()]
        return Examples(inputs, targets, self.predictions[rows], self.tokens[rows])

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], Sequence[Any] | None]:
        """One epoch's inputs and targets. A subclass may vary them, but not their counts of predictions."""
        return self.inputs, self.targets

    def batches(self, options: Hyperparameters, epoch: int = 0, skipped: int = 0) -> Iterator[Batch]:
        """Every example once, in an order that the seed and the epoch fix, but for `skipped` batches."""
        inputs, targets = self.draw(np.random.default_rng([options.seed, epoch, 1]))
        for rows in self._groups(options, epoch)[skipped:]:
            chosen = rows.tolist()
            own_inputs = [inputs[i] for i in chosen]
            own_targets = None if targets is None else [targets[i] for i in chosen]
            yield Batch(
                own_inputs, own_targets, int(self.predictions[rows].sum()), int(self.tokens[rows].sum())
            )

    def rows_within(self, tokens: int) -> int:
        """How many examples have at most this many tokens, even if they are the longest."""
        sources = self.inputs.lengths() if isinstance(self.inputs, Packed) else 0
        longest_first = np.sort(np.maximum(self.tokens, sources))[::-1]
        return int(np.searchsorted(longest_first.cumsum(), tokens, "right"))

    def steps_per_epoch(self, options: Hyperparameters) -> int:
        return -(-len(self._groups(options, 0)) // (options.accumulate or 1))

    def updates(self, options: Hyperparameters, done: int = 0) -> Iterator[list[Batch]]:
        """The batches of each step after the first `done`, without end. The seed alone fixes them."""
        first_epoch, skipped = divmod(done, self.steps_per_epoch(options))
        accumulate = options.accumulate or 1
        for epoch in count(first_epoch):
            batches = self.batches(options, epoch, skipped * accumulate)
            while update := list(islice(batches, accumulate)):
                yield update
            skipped = 0

    def digest(self) -> str:
        """Changes if any id or any float does."""
        digest = hashlib.sha256()
        for sequences in (self.inputs, () if self.targets is None else self.targets):
            for words in _separated(sequences):
                digest.update(words.astype("<i4").tobytes())
        return digest.hexdigest()

    def _groups(self, options: Hyperparameters, epoch: int) -> list[NDArray[np.int64]]:
        generator = np.random.default_rng([options.seed, epoch])
        return batch_at_random(self.tokens, generator, tokens=options.batch_tokens, rows=options.batch_size)


def _separated(sequences: Sequence[Any]) -> Iterator[NDArray[Any]]:
    """Every number as 32 bits, in parts of any size, with -1 after each sequence."""
    if isinstance(sequences, Packed) and sequences.ids.dtype.kind != "f":
        yield from sequences.separated()
        return
    for sequence in sequences:
        values = np.asarray(sequence)
        if values.dtype.kind == "f":
            values = values.astype(np.float32).view(np.int32)
        yield np.append(values, -1)
