"""The tables of classifiers and taggers that have few labelled rows, or none."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from bench.tables.results import Results, span

_SETS = {
    "banking77": "Banking77's intents",
    "xquad": "XQuAD's questions, by article",
    "sst2": "SST-2's sentiment",
    "e2e": "E2E's restaurants, by area",
}
_TAGGERS = {"minilm": "paraphrase-multilingual-MiniLM-L12-v2", "mbert": "bert-base-multilingual-cased"}


def no_labels(results: Results) -> Iterator[Any]:
    yield (
        "Data",
        "Labels",
        "Texts, and labelled rows",
        "`predict --labels`",
        "k-means",
        "`train --labels`",
        "Its ECE",
        "Seeds",
    )
    for job, found in results.latest("no_labels").items():
        seeds, rows = found["seeds"], f"{found['unlabelled']:,} and {found['labelled']}"
        scores = (_over(seeds, key) for key in ("k-means", "accuracy", "ece"))
        yield (
            _SETS[job.partition(",")[0]],
            found["labels"],
            rows,
            f"{found['names']:.1f}",
            *scores,
            len(seeds),
        )


def out_of_scope(results: Results) -> Iterator[Any]:
    seeds = results.latest("out_of_scope", "banking77")
    yield (
        "AUROC of `in_scope`",
        "Of the confidence",
        "Of the nearest training row",
        "In scope, kept",
        "Out of scope, rejected",
    )
    yield [_over(seeds, key) for key in ("in_scope", "confidence", "nearest row", "kept", "rejected")]


def few_tags(results: Results) -> Iterator[Any]:
    yield "From", "F1 of the probe", "F1 fine-tuned", "Samples"
    for name, seeds in results.latest("few_tags").items():
        yield f"`{_TAGGERS[name]}`", _over(seeds, "probe"), _over(seeds, "f1"), len(seeds)


def _over(seeds: list[dict[str, float]], key: str) -> str:
    """The mean, and the least and the most."""
    if not (values := [each[key] for each in seeds if key in each]):
        return ""
    return f"{mean(values):.1f}" + (f" ({span(values, '.1f')})" if len(set(values)) > 1 else "")
