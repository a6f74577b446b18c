"""Plots for a model of pictures: its attention over a picture, and its worst mistakes."""

import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from numbaformer.data.media import FileError
from numbaformer.data.pictures import PICTURES, decode
from numbaformer.data.preprocessing import Patches
from numbaformer.errors import InputError
from numbaformer.pipeline import Inspection
from numbaformer.plots.lettering import Lettering
from numbaformer.plots.picture import Picture

_INCHES = 2.4  # of a picture's side
_THUMBNAIL = 480, 480
_CAPTION = 30  # characters of a line
_CLIPPED = 99  # the percentile that gets the full colour, since a few patches often take most of the weight


def attention_over(picture: Patches, found: Inspection, layers: list[int], heads: list[int]) -> Figure:
    """How much the class token attends to each patch. The first panel is the picture alone."""
    patching = picture.preprocessor.patching
    (down, across), maps = patching.grid, list(product(layers, heads))
    columns = len(heads) + 1 if layers[1:] and heads[1:] else min(len(maps) + 1, 4)
    panels: list[tuple[int, int] | None] = [None, *maps]
    if layers[1:] and heads[1:]:  # a row for each layer
        panels = [panel for layer in layers for panel in (None, *product([layer], heads))]
    rows, inches = math.ceil(len(panels) / columns), min(_INCHES, 24 / columns)
    figure = Picture((max(4, inches * columns), (inches + 0.25) * rows + 0.4), layout="constrained")
    extent = 0, across * patching.size, down * patching.size, 0
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        axes.imshow(picture.pixels[: extent[2], : extent[1]], extent=extent)
        if panel is None:
            axes.set_title("as the model reads it", fontsize=9)
            continue
        layer, head = panel
        weights = found.encoder[layer - 1].weights[head - 1, 0, 1:].reshape(down, across)
        if not np.isfinite(weights).all():
            raise InputError("the model's attention is not numbers: its weights are damaged or have diverged")
        highest = float(np.percentile(weights, _CLIPPED))
        axes.imshow(weights, "inferno", alpha=0.7, vmin=0, vmax=highest, extent=extent, interpolation="none")
        axes.set_title(f"layer {layer}, head {head}", fontsize=9)
    figure.suptitle("Where the class token looks: brighter is more")
    return figure


def mistakes(scores: Mapping[str, Any]) -> Figure:
    """The pictures behind the worst mistakes that `evaluate` gave, each with its truth and its prediction."""
    worst = scores.get("mistakes")
    if worst is None or not all(PICTURES.is_named_by(each.get("text", ""), Path()) for each in worst):
        raise InputError("only a classifier or a scorer of pictures has mistakes to draw")
    captions = list(map(_caption, worst))
    lettering = Lettering(line for caption in captions for line in caption)
    columns = min(5, max(2, len(worst)))
    rows = max(1, math.ceil(len(worst) / columns))
    figure = Picture((_INCHES * columns, (_INCHES + 0.6) * rows + 0.4), layout="constrained")
    for index, (mistake, caption) in enumerate(zip(worst, captions, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        axes.set_xlabel("\n".join(map(lettering.spell, caption)), fontsize=9, **lettering.style)
        try:
            image = decode(mistake["text"], mistake["text"])
        except FileError:
            axes.text(0.5, 0.5, "no file to show", ha="center", transform=axes.transAxes)
        else:
            image.thumbnail(_THUMBNAIL)
            axes.imshow(np.asarray(image))
    figure.suptitle("The worst mistakes. Look for wrong labels among them." if worst else "No mistakes.")
    return figure


def _caption(mistake: Mapping[str, Any]) -> list[str]:
    confidence = f" ({mistake['confidence']:.0%})" if "confidence" in mistake else ""
    name = Path(mistake["text"]).name
    return [
        f"true: {_shown(mistake['true'])}",
        f"predicted: {_shown(mistake['predicted'])}{confidence}",
        name if len(name) <= _CAPTION else f"…{name[1 - _CAPTION :]}",
    ]


def _shown(answer: Any) -> str:
    if isinstance(answer, float):
        return f"{answer:.4g}"
    text = (", ".join(answer) or "none") if isinstance(answer, list) else str(answer)
    return text if len(text) <= _CAPTION - 10 else f"{text[: _CAPTION - 11]}…"
