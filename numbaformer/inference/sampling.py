"""Drawing a token with a temperature, top-p (nucleus) and min-p sampling, from one uniform random number."""

import math

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.sampling_parameters import SamplingParameters

_DEPTHS = 7, 11, 200  # how far below the highest logit the sorted ones go, at each try
_EXTREME = 1e20  # a temperature beyond this, or its inverse, draws as this does, and could overflow


def draw_sorted(
    log_probs: NDArray[np.float64], strategy: SamplingParameters, uniform: NDArray[np.float64]
) -> NDArray[np.int64]:
    """A column of each row, whose candidates are sorted, by inverting the cumulative distribution."""
    weights = np.exp((log_probs - log_probs[:, :1]) * _inverse(strategy.temperature))
    cumulative = weights.cumsum(axis=1)
    last_in_nucleus = (cumulative < strategy.top_p * cumulative[:, -1:]).sum(axis=1, keepdims=True)
    last_likely = (weights >= strategy.min_p).sum(axis=1, keepdims=True) - 1
    last = np.minimum(last_in_nucleus, last_likely)
    mass = np.take_along_axis(cumulative, last, axis=1)
    choices: NDArray[np.int64] = (cumulative < uniform[:, None] * mass).sum(axis=1)
    return choices


def draw_unsorted(
    logits: NDArray[np.float32], total: float, strategy: SamplingParameters, uniform: float
) -> int:
    """The token that `draw_sorted` would give, sorting no more of the vocabulary than the draw reaches.

    The highest logit is 0, and `total` is the sum of their exponentials at the temperature.
    """
    is_filtered = strategy.top_p < 1 or strategy.min_p > 0
    reach = total * (strategy.top_p if is_filtered else uniform)
    deepest = -math.log(strategy.min_p) if strategy.min_p else math.inf
    for depth in _DEPTHS:
        ids = np.flatnonzero(logits >= -min(depth, deepest) / _inverse(strategy.temperature))
        ranked = np.sort(likely := logits[ids])[::-1]
        sums = exponentials(ranked, strategy.temperature).cumsum(dtype=np.float64)
        if sums[-1] >= reach or depth >= deepest:
            break
    place = sums.searchsorted(min(reach, sums[-1]))
    if is_filtered:
        place = sums.searchsorted(uniform * sums[place])
    return int(ids[likely == ranked[place]][np.count_nonzero(ranked[:place] == ranked[place])])


def exponentials(logits: NDArray[np.float32], temperature: float = 1.0) -> NDArray[np.float32]:
    if temperature == 1:
        return np.exp(logits)
    scaled: NDArray[np.float32] = logits * np.float32(_inverse(temperature))
    np.exp(scaled, out=scaled)
    return scaled


def _inverse(temperature: float) -> float:
    return 1 / min(max(temperature, 1 / _EXTREME), _EXTREME)
