"""Whether one model beats another on the same rows: the paired bootstrap (Koehn, 2004)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError

Array = NDArray[Any]

BY_ROW = "by_row"  # the key of a `ByRow` among a task's metrics, which users do not see

_RESAMPLES = 1000


class ByRow(NamedTuple):
    """A task's main metric, in a form that can be computed again on any sample of the rows."""

    metric: str
    rows: int
    score: Callable[[Array], float]  # of the rows with these indices

    @classmethod
    def ratio(cls, metric: str, above: Array, below: Array) -> "ByRow":
        """100 * sum(above) / sum(below), to which each row adds a part."""
        return cls(metric, len(above), lambda rows: 100 * above[rows].sum() / max(1, below[rows].sum()))

    @classmethod
    def mean(cls, metric: str, values: Array) -> "ByRow":
        """`values` run from 0 to 1."""
        return cls.ratio(metric, values, np.ones(len(values)))


def paired_difference(first: ByRow, other: ByRow) -> dict[str, Any]:
    """The other's score minus the first's, with its 95% interval.

    Both are scored on the same resampled rows, so a row that both get right, or both wrong, adds no doubt.
    """
    if (first.metric, first.rows) != (other.metric, other.rows):
        raise InputError(
            f"the models cannot be compared: one has {first.metric} on {first.rows:,} rows, and the other "
            f"{other.metric} on {other.rows:,}"
        )

    def gain(rows: Array) -> float:
        return float(other.score(rows) - first.score(rows))

    rng = np.random.default_rng(0)
    gains = [gain(rng.integers(first.rows, size=first.rows)) for _ in range(_RESAMPLES)]
    interval = np.percentile(gains, [2.5, 97.5]).tolist()
    points = gain(np.arange(first.rows))
    return {"metric": first.metric, "points": points, "interval": interval, "rows": first.rows}
