"""mypy checks this file, and nothing runs it. Under `strict`, an ignore that hides no error is itself one."""

from pathlib import Path

import numbaformer as nf
from numbaformer.sklearn import Classifier, Embedder

pipe = nf.train("classify", "a.csv", out="a", from_=Path("b"), lr=1e-4, columns=["text", 2], device="cuda")
nf.distil(pipe, ["a"], out="b", speedup=3, epochs=1).predict(["a"])
pipe.predict(["a"], schema={"type": "object"}, temperature=1)
Classifier(from_="b", epochs=1)
Embedder(from_="b", fine_tune=True)

nf.train("classify", "a.csv", out="a", learning_rate=1e-4)  # type: ignore[call-arg]
nf.train("classify", "a.csv", out="a", device="gpu")  # type: ignore[arg-type]
nf.train("classify", "a.csv", out="a", epochs="3")  # type: ignore[arg-type]
nf.distil(pipe, ["a"], out="b", speed=3)  # type: ignore[call-arg]
pipe.predict(["a"], regex=1)  # type: ignore[arg-type]
pipe.chat([], choices=[1])  # type: ignore[list-item]
nf.load("a", precision="fp16")  # type: ignore[arg-type]
Classifier(learning_rate=1e-4)  # type: ignore[call-arg]
