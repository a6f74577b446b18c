"""The tables of what large or awkward inputs cost."""

from collections.abc import Iterator
from typing import Any

from bench.tables.results import Results, number

_AWKWARD = {
    "many_rows": "`classify`: a million rows",
    "many_tagged_words": "`tag`: 1.8 million words",
    "many_labels": "`predict`: 2,000 lines, 5,000 labels",
    "no_spaces": "`lm`: 250 KB without spaces",
    "long_line": "`embed`: a 10 MB line",
    "endless_line": "A gzipped 2 GB line",
}


def corpora(results: Results) -> Iterator[Any]:
    yield "Text, MB", "First start, s", "Cached, s", "Peak MB"
    for found in results.latest("corpus").values():
        first, second = found["first start"], found["second start"]
        figures = found["text, MB"], first["seconds"], second["seconds"], first["anonymous, MB"]
        yield list(map(number, figures))


def awkward(results: Results) -> Iterator[Any]:
    def cost(found: dict[str, Any]) -> str:
        figures = f"{found['seconds']:.1f}, {number(found['MB'])}"
        return f"{figures}, refused" if "refusal" in found else figures

    yield "Input", "Seconds, MB", "At ten times"
    for name, job in _AWKWARD.items():
        yield job, *(cost(results.latest("costs", f"{name} {size}")) for size in ("1x", "10x"))


def sharing(results: Results) -> Iterator[Any]:
    found = results.latest("costs", "shared_cores")
    yield "MiniLM embeds a sentence", "Alone", "Beside another process"
    yield "ms", number(found["alone, ms"]), number(found["beside another, ms"])
