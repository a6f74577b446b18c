"""Drawing a token with a temperature and top-p (nucleus) sampling, from one uniform random number."""

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.strategy import Strategy

_DEPTHS = 7, 11, 200  # how far below the highest logit the sorted ones go, at each try
_HUGE = float(np.finfo(np.float32).max)


def draw_sorted(
    log_probs: NDArray[np.float64], strategy: Strategy, uniform: NDArray[np.float64]
) -> NDArray[np.int64]:
    """A column of each row, whose candidates are sorted, by inverting the cumulative distribution."""
    cumulative = np.exp((log_probs - log_probs[:, :1]) / strategy.temperature).cumsum(axis=1)
    last = (cumulative < strategy.top_p * cumulative[:, -1:]).sum(axis=1, keepdims=True)
    mass = np.take_along_axis(cumulative, last, axis=1)
    choices: NDArray[np.int64] = (cumulative < uniform[:, None] * mass).sum(axis=1)
    return choices


def draw_unsorted(logits: NDArray[np.float32], total: float, strategy: Strategy, uniform: float) -> int:
    """The token that `draw_sorted` would give, sorting no more of the vocabulary than the draw reaches.

    The highest logit is 0, and `total` is the sum of their exponentials at the temperature.
    """
    reach = total * (strategy.top_p if strategy.top_p < 1 else uniform)
    for depth in _DEPTHS:
        ids = np.flatnonzero(logits >= -min(depth * strategy.temperature, _HUGE))
        ranked = np.sort(likely := logits[ids])[::-1]
        sums = exponentials(ranked, strategy.temperature).cumsum(dtype=np.float64)
        if sums[-1] >= reach:
            break
    place = sums.searchsorted(min(reach, sums[-1]))
    if strategy.top_p < 1:
        place = sums.searchsorted(uniform * sums[place])
    return int(ids[likely == ranked[place]][np.count_nonzero(ranked[:place] == ranked[place])])


def exponentials(logits: NDArray[np.float32], temperature: float = 1.0) -> NDArray[np.float32]:
    if temperature == 1:
        return np.exp(logits)
    scaled: NDArray[np.float32] = logits * np.float32(min(max(1 / temperature, 1e-30), 1e30))
    np.exp(scaled, out=scaled)
    return scaled
