"""Where a classifier goes wrong, and whether its confidence can be trusted, from what `evaluate` gave."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from numbaformer.errors import InputError
from numbaformer.plots.lettering import Lettering
from numbaformer.plots.picture import Picture

MOST_LABELS = 25  # in a matrix; of more, those that are confused most
_LONGEST_NAME = 32


def confusion(scores: Mapping[str, Any]) -> Figure:
    """Each cell holds a count of rows, and is shaded by its share of the true label's."""
    if "confusion" not in scores:
        raise InputError("only a classifier with one label a text has a confusion matrix")
    matrix, wrong = scores["confusion"], Counter[str]()
    for true, row in matrix.items():
        for said, count in row.items():
            wrong.update(dict.fromkeys((true, said), count * (said != true)))
    chosen = set(sorted(matrix, key=lambda name: -wrong[name])[:MOST_LABELS])
    names = [name for name in matrix if name in chosen]
    counts = np.array([[matrix[true].get(said, 0) for said in names] for true in names])
    shares = counts / np.array([[max(1, sum(matrix[true].values()))] for true in names])

    side = 2.8 + 0.3 * len(names) + 0.07 * min(_LONGEST_NAME, max(map(len, names)))
    figure = Picture((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=9)
    lettering = Lettering(names)
    ticks = [lettering.spell(n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…") for n in names]
    axes.set_xticks(
        range(len(names)), ticks, rotation=45, ha="right", rotation_mode="anchor", **lettering.style
    )
    axes.set_yticks(range(len(names)), ticks, **lettering.style)
    part = f"\nThe {len(names)} most confused of {len(matrix):,} labels" if len(names) < len(matrix) else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"Accuracy {scores['accuracy']:.1f}{part}")
    return figure


def reliability(scores: Mapping[str, Any]) -> Figure:
    """A calibrated model's curve follows the diagonal. One that is too sure lies below it."""
    if "reliability" not in scores:
        raise InputError("only a classifier has a reliability curve")
    sure, right, rows = (
        [each[key] for each in scores["reliability"]] for key in ("confidence", "accuracy", "rows")
    )
    figure = Picture((5, 6), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    curve.plot([0, 100], [0, 100], color="grey", linestyle="--", label="calibrated")
    curve.plot(sure, right, marker="o", label="this model", clip_on=False)
    curve.set(
        xlim=(0, 100),
        ylim=(0, 100),
        ylabel="accuracy",
        title=f"Expected calibration error {scores['ece']:.1f}",
    )
    curve.legend(frameon=False)
    curve.grid(alpha=0.3)
    counts.bar(10 * np.ceil(np.array(sure) / 10).clip(1, 10) - 5, rows, width=9)
    counts.set(xlabel="confidence", ylabel="rows")
    return figure
