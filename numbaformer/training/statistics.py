"""Correlations and confidence intervals, on the scale of 100."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Z = 1.96  # standard errors on each side of a 95% interval


def pearson(first: NDArray[Any], second: NDArray[Any]) -> float:
    """0 if either side never varies."""
    a, b = (side.astype(float) - side.mean(dtype=float) for side in (first, second))
    spread = math.sqrt(a @ a) * math.sqrt(b @ b)
    return float(np.clip(100 * (a @ b) / spread, -100, 100)) if np.ptp(first) and np.ptp(second) else 0.0


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float:
    return pearson(_ranks(first), _ranks(second))


def area_under_roc(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    """The chance that a positive row has a higher score than a negative one. A tie counts half."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    return float(100 * (_ranks(scores)[is_positive].mean() - positives / 2) / negatives)


def _ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[places])


def share_interval(percent: float, rows: int) -> list[float]:
    """Wilson's."""
    share, added = percent / 100, _Z**2 / rows
    reach = math.sqrt(added * share * (1 - share) + added**2 / 4)
    return [min(100.0, max(0.0, 100 * (share + added / 2 + side) / (1 + added))) for side in (-reach, reach)]


def correlation_interval(percent: float, rows: int) -> list[float]:
    """By Fisher's transformation, with Bonett and Wright's variance for ranks."""
    if rows <= 3:
        return [-100.0, 100.0]
    correlation = min(1 - 1e-12, max(1e-12 - 1, percent / 100))
    reach = _Z * math.sqrt((1 + correlation**2 / 2) / (rows - 3))
    return [100 * math.tanh(math.atanh(correlation) + side) for side in (-reach, reach)]


def ratio_interval(above: NDArray[Any], below: NDArray[Any]) -> list[float]:
    """Of sum(above) / sum(below), a share to which each row adds a part, by the delta method."""
    total = max(1, below.sum())
    ratio = above.sum() / total
    reach = _Z * math.sqrt(np.square(above - ratio * below).sum()) / total
    return [float(np.clip(100 * (ratio + side), 0, 100)) for side in (-reach, reach)]


def standard_error(percent: float, rows: int) -> float:
    """Of a share of the rows. It is never 0, since even a perfect score on a few rows proves little."""
    share = (percent / 100 * rows + 1) / (rows + 2)
    return float(100 * np.sqrt(share * (1 - share) / (rows + 2)))


def correlation_error(percent: float, rows: int) -> float:
    return float(100 * (1 - (percent / 100 * rows / (rows + 2)) ** 2) / np.sqrt(rows))
