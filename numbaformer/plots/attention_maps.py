"""Attention weights as heat maps: a row for each query, and a column for each key."""

import math
from itertools import pairwise, product
from typing import Any
from unicodedata import east_asian_width

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from numbaformer.errors import InputError
from numbaformer.pipeline import Inspection, Pipeline
from numbaformer.plots.choices import Choice, chosen
from numbaformer.plots.lettering import Lettering
from numbaformer.plots.photographs import attention_over
from numbaformer.plots.picture import Picture
from numbaformer.tasks.common.picture_task import PictureTask

MOST_TOKENS = 400  # along a side of the whole picture, which is then about 5,000 pixels
MOST_MAPS = 288
_TITLES = {
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
    "cross": "Cross-attention",
}
_LONGEST_LABEL = 24
_COLOURS = colormaps["Blues"].with_extremes(bad="0.8")  # grey where the mask hides a key


def attention(
    pipe: Pipeline,
    text: Any,
    *,
    target: str | None = None,
    kind: str | None = None,
    layer: Choice | None = None,
    head: Choice = "all",
) -> Figure:
    """A map for each chosen layer and head, both counted from 1. By default, all heads of the last layer.

    `kind` is `encoder`, `decoder` or `cross`; by default the last of those that the model has.
    A model of pictures takes one in place of the `text`, and its maps are laid over it.
    """
    # A long text is refused before the model runs.
    if pipe.task.reads_text and isinstance(text, str) and len(text) > MOST_TOKENS:
        count = len(pipe.tokenizer.encode(text.encode(errors="replace").decode()))
        if count > MOST_TOKENS:
            room = min(MOST_TOKENS, pipe.task.max_length)
            raise InputError(
                f"{count:,} tokens are too many to draw: one --layer and --head has room for {room}"
            )
    found = pipe.inspect(text, target)
    kind = _checked_kind(kind, found)
    stack = getattr(found, kind)
    layers = chosen(len(stack) if layer is None else layer, range(1, len(stack) + 1), "layer")
    heads = chosen(head, range(1, len(stack[0].queries) + 1), "head")
    maps = list(product(layers, heads))
    if isinstance(pipe.task, PictureTask):
        _checked_side(len(layers), len(heads), 1, 1)
        return attention_over(pipe.task.read_picture(text), found, layers, heads)
    columns = len(heads) if layers[1:] and heads[1:] else min(len(maps), 4)
    rows = math.ceil(len(maps) / columns)
    queries, keys = _labels(found, kind)
    side = _checked_side(rows, columns, len(queries), len(keys))

    weights = [np.ma.array(stack[n - 1].weights[h - 1], mask=~stack[n - 1].mask) for n, h in maps]
    if math.isnan(highest := float(np.max([each.max() for each in weights]))):
        raise InputError("the model's attention is not numbers: its weights are damaged or have diverged")

    lettering = Lettering([*queries, *keys])
    queries, keys = ([lettering.spell(label) for label in labels] for labels in (queries, keys))
    cell = float(np.clip(12 / side, 0.12, 0.4))  # inches
    points = min(11.0, 58 * cell)
    left, under = (max(_inches(label, points) for label in labels) for labels in (queries, keys))
    # The eye can follow a few tokens across the grid, and a great many labels take long to draw.
    label_each = len(keys) >= 10 and len(maps) * len(keys) <= MOST_TOKENS
    width = columns * max(1.25, cell * len(keys) + 0.15) + left * (columns if label_each else 1) + 1.3
    height = rows * (cell * len(queries) + 0.35) + under * (rows if label_each else 1) + 0.8
    figure = Picture((max(width, 4), max(height, 2.5)), layout="constrained")
    grid, style = figure.add_gridspec(rows, columns), {"fontsize": points, **lettering.style}
    for index, (number, head_number) in enumerate(maps):
        axes = figure.add_subplot(grid[index], xticks=[], yticks=[])
        image = axes.imshow(
            weights[index], _COLOURS, vmin=0, vmax=highest, aspect="auto", interpolation="none"
        )
        axes.set_title(f"layer {number}, head {head_number}", fontsize=9, y=1, pad=4)
        axes.tick_params(length=0)
        if label_each or index % columns == 0:
            axes.set_yticks(range(len(queries)), queries, **style)
        if label_each or index + columns >= len(maps):  # nothing is under it
            axes.set_xticks(range(len(keys)), keys, **style)
            for label in axes.get_xticklabels():
                label.set_rotation(0 if under <= cell or len(label.get_text()) == 1 else 90)
    figure.colorbar(image, ax=figure.axes, label="weight", pad=0.01, fraction=0.25 / width, aspect=6 * height)
    figure.suptitle(_TITLES[kind])
    figure.supxlabel("key: the token that is looked at", fontsize=10)
    writes = found.target_tokens and kind != "encoder"
    figure.supylabel("query: read → written" if writes else "query", fontsize=10)
    return figure


def _checked_kind(kind: str | None, found: Inspection) -> str:
    if not (kinds := [name for name in _TITLES if getattr(found, name)]):
        raise InputError(
            "this model has no attention to draw. `plot history` shows its training, "
            "and in Python `pipe.inspect(text)` gives its hidden states"
        )
    if kind is not None and kind not in kinds:
        raise InputError(f"this model has no {kind!s:.40} attention: choose {' or '.join(kinds)}")
    return kind or kinds[-1]


def _labels(found: Inspection, kind: str) -> tuple[list[str], list[str]]:
    """Those of the queries and of the keys. A translator's query is about the token that it will write."""
    text, target = (
        [name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in names]
        for names in (found.tokens, found.target_tokens)
    )
    if kind == "encoder" or not target:
        return text, text
    shown = (name if name.strip(" ") else "␣" * len(name) for name in target)
    queries = [f"{read} → {written}" for read, written in pairwise(shown)]
    return queries, text if kind == "cross" else target[:-1]


def _checked_side(rows: int, columns: int, queries: int, keys: int) -> int:
    """How many tokens lie along the picture's longer side."""
    if rows * columns > MOST_MAPS:
        raise InputError(
            f"{rows * columns} maps are too many: choose up to {MOST_MAPS} by --layer and --head"
        )
    count, tokens = max((rows, queries), (columns, keys), key=math.prod)
    if count * tokens > MOST_TOKENS:
        raise InputError(
            f"{tokens:,} tokens are too many to draw: this grid of {rows} by {columns} maps has room for "
            f"{MOST_TOKENS // count}, and one --layer and --head for {MOST_TOKENS}"
        )
    return count * tokens


def _inches(label: str, points: float) -> float:
    """About how long a label is."""
    return sum(1 if east_asian_width(c) in "WF" else 0.62 for c in label) * points / 72
