"""The options of prediction that a classifier takes, or that make one of an embedder."""

from dataclasses import dataclass

from numbaformer.options import TEXT, Options, option


@dataclass(frozen=True)
class LabelOptions(Options):
    labels: str | None = option(
        TEXT,
        None,
        "Classify by these names, with an embedder or a model of entailment. A file has one a line, perhaps "
        "as NAME: DESCRIPTION.",
        "A,B|FILE",
    )
    reject: str | None = option(
        TEXT, None, "Give this name to a text that fits none of a classifier's labels."
    )


OPTIONS = LabelOptions
