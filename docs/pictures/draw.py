"""Draw the manual's pictures: `numbaformer demo --out demo`, and then `python docs/pictures/draw.py demo`.

It needs a CJK font, and downloads bert-base-multilingual-cased.
"""

import sys
from pathlib import Path

import numbaformer as nf

HERE, SENTENCE = Path(__file__).parent, "Why do we work?"

folder = Path(sys.argv[1], "model")
demo, bert = nf.load(folder), nf.load("google-bert/bert-base-multilingual-cased")
figures = {
    "positions": nf.plots.positions(demo),
    "encoder": nf.plots.attention(demo, SENTENCE, kind="encoder", layer=1),
    "decoder": nf.plots.attention(demo, SENTENCE, kind="decoder", layer=1, head=[1, 3]),
    "cross": nf.plots.attention(demo, SENTENCE, kind="cross", layer=2),
    "history": nf.plots.history({"demo/model": folder}),
    "bert": nf.plots.attention(bert, "我喜欢吃苹果，因为它很甜。", layer=8),
}
for name, figure in figures.items():
    figure.savefig(HERE / f"{name}.png", dpi=80)
