"""The tables of the page on web exports."""

from collections.abc import Iterator
from typing import Any

from bench.tables.results import Results, number, speed


def _times(found: dict[str, Any], *names: str) -> Iterator[str]:
    for name in names:
        ours, peer = (number(found[name][side]["ms"]) for side in ("ours", "peer"))
        yield f"{speed(found[name]['speed'])} {ours} / {peer}"


def _both(sides: dict[str, Any]) -> str:
    return f"{sides['ours']} / {sides['peer']}"


def embedding_in_a_browser(results: Results) -> Iterator[Any]:
    yield "MiniLM", "MB", "First result, ms", "30 single texts", "64 together", "Cosine with Python"
    for precision in ("float32", "int8"):
        found = results.latest("web", f"minilm-{precision}")
        yield precision, _both(found["mb"]), *_times(found, "first", "one", "batch"), _both(found["cosine"])


def writing_in_a_browser(results: Results) -> Iterator[Any]:
    yield "SmolLM2-135M", "MB", "First token, ms", "Writing 24 tokens", "Reading five reviews"
    for precision in ("float32", "int8", "int4"):
        found = results.latest("web", f"smol-{precision}")
        yield precision, _both(found["mb"]), *_times(found, "first", "decode", "prefill")
