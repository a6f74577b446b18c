"""The tables of transcribing, and of fine-tuning a speech recogniser."""

from collections.abc import Iterator
from operator import itemgetter
from statistics import mean
from typing import Any

from bench.tables.results import Results, number, speed, with_spread

_WORKLOADS = {"clips": "Short clips", "long": "A long recording"}


def transcribing(results: Results) -> Iterator[Any]:
    yield "Job", "Library", "Seconds", "WER", "Our speed over it"
    for name, found in results.latest("speech").items():
        workload, precision = name.split("-")
        fastest: dict[str, Any] = {}
        for side in found["sides"]:
            fastest[side["library"]] = min(side, fastest.get(side["library"], side), key=itemgetter("ms"))
        for row, (library, side) in enumerate(fastest.items()):
            job = "" if row else f"{_WORKLOADS[workload]}, {precision}"
            seconds = with_spread([each / 1000 for each in side["rounds_ms"]])
            yield job, library, seconds, f"{side['wer']:.1f}", speed(side["speed"]) if row else ""


def digits(results: Results) -> Iterator[Any]:
    rates = {name: found["wer"] for name, found in results.latest("digits").items() if name != "race"}
    yield "The unheard speaker", *rates, "Mean"
    yield "WER", *map(number, rates.values()), number(mean(rates.values()))
