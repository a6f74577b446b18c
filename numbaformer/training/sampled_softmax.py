"""Which tokens stand for the vocabulary at each step of a run."""

from collections.abc import Sequence

import numpy as np

from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Integers
from numbaformer.models.base import IGNORE_INDEX
from numbaformer.training.examples import Batch, Examples

_COUNTED = 20_000  # examples, which are enough to tell common tokens from rare ones
_FLATTENING = 0.75  # the power of a token's count: rare ones are drawn more often than they occur


class Sampler:
    """The seed, the step and the update's targets fix a draw, so every rank makes the same one."""

    def __init__(self, train: Examples, vocab_size: int, count: int, seed: int) -> None:
        written = train.targets or train.inputs  # a language model predicts its inputs
        some = [written[i] for i in range(0, len(written), -(-len(written) // _COUNTED))]
        self.weights = (np.bincount(_learned(some), minlength=vocab_size) + 1.0) ** _FLATTENING
        self.count, self.seed = count, seed

    def draw(self, step: int, batches: Sequence[Batch]) -> Candidates | None:
        targets = _learned([ids for batch in batches for ids in batch.targets or batch.inputs])
        return Candidates.draw(self.weights, self.count, targets, np.random.default_rng([self.seed, step, 3]))


def _learned(targets: Sequence[Integers]) -> Integers:
    ids = np.concatenate(targets)
    return np.asarray(ids[ids != IGNORE_INDEX])
