"""Sampled softmax: a few tokens stand for the whole vocabulary in one training step."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers


class Candidates(NamedTuple):
    """With -log(probability) added to each logit, their sum of exponentials is unbiased."""

    ids: Integers  # in ascending order
    probabilities: NDArray[np.float64]  # that each had of being drawn

    @classmethod
    def draw(
        cls, weights: NDArray[np.float64], count: int, targets: Integers, generator: np.random.Generator
    ) -> Self | None:
        """Every target, and others by priority sampling: `count` in all, or twice the distinct targets.

        None if that is the whole vocabulary.
        """
        priorities = weights / (1 - generator.random(len(weights)))
        priorities[targets] = np.inf
        count = max(count, 2 * int(np.isinf(priorities).sum()))
        if count >= len(weights):
            return None
        threshold = np.partition(priorities, -count - 1)[-count - 1]
        ids = np.flatnonzero(priorities > threshold)
        return cls(ids, np.where(np.isinf(priorities[ids]), 1.0, np.minimum(1.0, weights[ids] / threshold)))
