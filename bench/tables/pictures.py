"""The tables of the page on pictures."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from bench.tables.results import Results, speed, with_spread


def embedding_photos(results: Results) -> Iterator[Any]:
    found = {name: side for name, side in results.latest("pictures", "embed").items() if "ms" in side}
    fastest = min(found[f"{peer} float32"]["ms"] for peer in ("transformers", "ONNX Runtime"))
    yield "dinov2-small embeds", "Photos a second", "Over the faster float32 peer", "Cosine with transformers"
    for name, side in found.items():
        rates = with_spread([1000 / each for each in side["rounds_ms"]])
        yield name.replace("ours", "numbaformer"), rates, speed(fastest / side["ms"]), f"{side['cosine']:.4f}"


def sorting_flowers(results: Results) -> Iterator[Any]:
    yield "From dinov2-small", "Runs", "Seconds to a saved model", "Accuracy"
    jobs = {
        "train": "`train classify`, which keeps the encoder frozen",
        "train-peer": "3 epochs in transformers",
    }
    for job, name in jobs.items():
        found = results.latest("pictures", job)
        seconds = found["seconds"]
        shown = with_spread(seconds) if seconds[1:] else seconds[0]
        yield name, len(seconds), shown, f"{mean(found['accuracy']):.1f}"
