"""Drawing a token with a temperature and top-p (nucleus) sampling, from one uniform random number."""

import numpy as np
from numpy.typing import NDArray

from numbaformer.inference.strategy import Strategy

_SORTED = 512  # candidates: this few are sorted, and more are first narrowed down


def draw_sorted(
    log_probs: NDArray[np.float64], strategy: Strategy, uniform: NDArray[np.float64]
) -> NDArray[np.int64]:
    """A column of each row, whose candidates are sorted, by inverting the cumulative distribution."""
    cumulative = np.exp((log_probs - log_probs[:, :1]) / strategy.temperature).cumsum(axis=1)
    last = (cumulative < strategy.top_p * cumulative[:, -1:]).sum(axis=1, keepdims=True)
    mass = np.take_along_axis(cumulative, last, axis=1)
    choices: NDArray[np.int64] = (cumulative < uniform[:, None] * mass).sum(axis=1)
    return choices


def draw_unsorted(logits: NDArray[np.float32], strategy: Strategy, uniform: float) -> int:
    """The token that `draw_sorted` would give, found as quickselect finds a median."""
    weights = logits - logits.max()
    np.exp(np.multiply(weights, 1 / max(strategy.temperature, 1e-30), out=weights), out=weights)

    def reaching(mass: float) -> tuple[int, float]:
        """The first token, likeliest first, with which the weights add up to `mass`; and their sum."""
        ids, own, before = None, weights, 0.0
        while len(own) > _SORTED:
            highest, lowest = own.max(), own.min()
            is_likelier = own > max(highest / 256, np.sqrt(highest) * np.sqrt(lowest))
            places = np.flatnonzero(is_likelier)
            if len(places) in (0, len(own)):  # they are all equal
                break
            if (reached := before + own[places].sum(dtype=np.float64)) < mass and own[~is_likelier].any():
                places, before = np.flatnonzero(~is_likelier), reached
            ids, own = places if ids is None else ids[places], own[places]
        ids = np.arange(len(own)) if ids is None else ids
        ids = ids[np.argsort(-logits[ids], kind="stable")]
        sums = before + weights[ids].cumsum(dtype=np.float64)
        place = min(np.searchsorted(sums, mass), np.searchsorted(sums, sums[-1]))
        return int(ids[place]), float(sums[place])

    total = float(weights.sum())
    kept = total if strategy.top_p == 1 else reaching(strategy.top_p * total)[1]
    return reaching(uniform * kept)[0]
