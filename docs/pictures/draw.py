"""Draw the manual's pictures: `numbaformer demo --out demo`, and then `python docs/pictures/draw.py`.

It runs the walkthrough's snippets for their numbers. It needs a CJK font, and downloads multilingual BERT.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from matplotlib.figure import Figure

import numbaformer as nf
from numbaformer.plots.lettering import Lettering

HERE, SENTENCE = Path(__file__).parent, "Why do we work?"

steps = (HERE.parent / "walkthrough.md").read_text("utf-8").partition("## How one word")[0]
kept, names = {}, {}
for snippet in re.findall(r"```python\n(.*?)```", steps, re.DOTALL):
    exec(snippet, names)
    kept = {name: np.copy(x) for name, x in names.items() if isinstance(x, np.ndarray)} | kept
first, last = SimpleNamespace(**kept), SimpleNamespace(**names)  # each array as it first was, and at the end
demo, tokens = last.pipe, last.seen.tokens


def maps(columns, height=2.0, **arrays):
    """A row for each token."""
    figure = Figure((8, height), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(arrays), squeeze=False)[0], arrays.items(), strict=True
    ):
        reach, is_signed = abs(values).max(), values.min() < 0
        image = axes.imshow(
            values,
            "RdBu_r" if is_signed else "Blues",
            aspect="auto",
            interpolation="nearest",
            vmin=-reach * is_signed,
            vmax=reach,
        )
        axes.set(title=title if len(arrays) > 1 else "", xlabel=columns)
        axes.set_yticks(range(len(tokens)), tokens)
        if values.shape[1] == len(tokens):
            axes.set_xticks(range(len(tokens)), tokens)
        figure.colorbar(image)
    return figure


def bars(labels, values, title):
    figure = Figure((8, 0.9 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(labels)), values, color="#2b6cb0"), fmt="%.2g", padding=3)
    axes.set_yticks(range(len(labels)), labels, **Lettering(labels).style)
    axes.set(xlabel=title, ylim=(len(labels) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def spreads(**arrays):
    figure = Figure((8, 2.2), layout="constrained")
    for axes, (title, x) in zip(figure.subplots(1, 2, sharey=True), arrays.items(), strict=True):
        axes.errorbar(tokens, x.mean(1), x.std(1), fmt="o", capsize=4, color="#2b6cb0")
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set_title(title)
    return figure


squares = {}
for name, parameter in last.model.parameters().items():
    if found := re.fullmatch(r"(\w+)\.blocks\.(\d)\.(\w*attention|feed_forward)\..*", name):
        label = f"{found[1]} {int(found[2]) + 1}, {found[3].replace('_', '-')}"
        squares[label] = squares.get(label, 0) + np.square(parameter.gradient()).sum()
likeliest = np.argsort(-last.p[3])[:5]
figures = {
    "embeddings": maps("Feature", x=first.x),
    "positions": nf.plots.positions(demo),
    "norm": spreads(Before=last.seen.encoder_states[0], After=first.normalised),
    "scores": maps("Key", 3.0, Scores=first.scores[0], Weights=last.softmax(first.scores)[0]),
    "encoder": nf.plots.attention(demo, SENTENCE, kind="encoder", layer=1),
    "feed-forward": maps("Unit", wide=first.wide),
    "decoder": nf.plots.attention(demo, SENTENCE, kind="decoder", layer=1, head=[1, 3]),
    "cross": nf.plots.attention(demo, SENTENCE, kind="cross", layer=2),
    "next": bars(
        [demo.tokenizer.decode([i]) for i in likeliest.tolist()], last.p[3, likeliest], "Probability"
    ),
    "gradients": bars(list(squares), np.sqrt(list(squares.values())), "The gradient's norm"),
    "history": nf.plots.history({"demo/model": "demo/model"}),
    "bert": nf.plots.attention(
        nf.load("google-bert/bert-base-multilingual-cased"), "我喜欢吃苹果，因为它很甜。", layer=8
    ),
}
for name, figure in figures.items():
    figure.savefig(HERE / f"{name}.png", dpi=80)
