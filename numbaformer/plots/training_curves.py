"""The losses and scores of one run or several, against steps or minutes."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from numbaformer.data.lines import open_file
from numbaformer.errors import InputError
from numbaformer.files import FilePath
from numbaformer.pipeline.folders import has_weights
from numbaformer.plots.lettering import Lettering
from numbaformer.plots.picture import Picture
from numbaformer.training.records import HISTORY, TIMES

MOST_RUNS = 10  # as many as there are colours
_POINTS = 200  # on a curve of training loss; a longer run's steps are averaged in as many groups

Curve = NDArray[np.float64]  # [2, points]: steps or minutes, and values


def history(
    runs: FilePath | Iterable[FilePath] | Mapping[str, FilePath], *, against: str = "steps"
) -> Figure:
    """A panel for the losses, and one for each validation score. A mapping gives the runs their names."""
    if against not in ("steps", "minutes"):
        raise InputError(f"against must be steps or minutes, not {against!r}")
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    folders = runs if isinstance(runs, Mapping) else {os.fspath(folder): folder for folder in runs}
    if not 1 <= len(folders) <= MOST_RUNS:
        raise InputError(f"give from 1 to {MOST_RUNS} runs, not {len(folders)}")
    curves = [_curves(Path(folder), against) for folder in folders.values()]
    scores = sorted({name for run in curves for name in run} - {"loss", "valid_loss"})

    figure = Picture((7 + 4 * len(scores), 4.2 + 0.22 * len(curves)), layout="constrained")
    losses, *others = figure.subplots(1, 1 + len(scores), squeeze=False)[0]
    panels = {"valid_loss": losses, **dict(zip(scores, others, strict=True))}
    thin: dict[str, Any] = {"linewidth": 1, "alpha": 0.55}
    dotted: dict[str, Any] = {"marker": "o", "markersize": 4}
    for index, run in enumerate(curves):
        for name, curve in run.items():
            panels.get(name, losses).plot(*curve, color=f"C{index}", **(thin if name == "loss" else dotted))
    for name, axes in panels.items():
        label = "loss" if axes is losses else name.replace("valid_", "validation ")
        axes.set(xlabel="steps" if against == "steps" else "minutes of training", ylabel=label)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    kinds = [Line2D([], [], color="black", **style) for style in (thin, dotted)]
    losses.legend(kinds, ["training", "validation"], loc="upper right", frameon=False)

    lettering = Lettering(folders)
    lines = [Line2D([], [], color=f"C{index}", linewidth=3) for index in range(len(curves))]
    # The names go in afterwards, since a legend leaves out those that start with an underscore.
    legend = figure.legend(lines, ["run"] * len(lines), loc="outside lower left", frameon=False)
    for text, name, run in zip(legend.get_texts(), folders, curves, strict=True):
        shown = lettering.spell(name if len(name) <= 70 else "…" + name[-69:])
        text.set(text=shown if run else f"{shown} (no steps: only its head was fitted)", **lettering.style)
    return figure


def _curves(folder: Path, against: str) -> dict[str, Curve]:
    if not (folder / HISTORY).is_file():
        cause = f"it has no {HISTORY}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a folder that train wrote: {cause}")
    if has_weights(folder) and not (folder / HISTORY).stat().st_size:
        return {}
    found = _read(folder / HISTORY, "loss")
    curves = {name: curve for name, curve in found.items() if name == "loss" or name.startswith("valid_")}
    groups = np.array_split(curves["loss"], min(_POINTS, curves["loss"].shape[1]), axis=1)
    curves["loss"] = np.stack([group.mean(1) for group in groups], axis=1)
    if against == "minutes":
        if not (folder / TIMES).is_file():
            raise InputError(
                f"{folder} has no {TIMES}, which earlier versions did not write: plot it against steps"
            )
        steps, seconds = _read(folder / TIMES, "seconds")["seconds"]
        for name, curve in curves.items():
            curves[name] = curve = curve[:, curve[0] <= steps[-1]]  # a run under way may be further on
            curve[0] = np.interp(curve[0], [0, *steps], [0, *seconds]) / 60
    return curves


def _read(path: Path, needed: str) -> dict[str, Curve]:
    """Each entry's finite values, by step. A last line with no end is still being written."""
    points: dict[str, list[tuple[float, float]]] = {}
    with open_file(path) as file:
        lines = file.read().split(b"\n")[:-1]
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            step = float(record["step"])
            for name, value in record.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    points.setdefault(name, []).append((step, value))
        except (ValueError, KeyError, TypeError, OverflowError):
            raise InputError(f"line {number} of {path} is damaged: it is not the record of a step") from None
    if needed not in points:
        raise InputError(f"{path} records no {needed} yet")
    return {name: np.array(pairs, np.float64).T for name, pairs in points.items()}
