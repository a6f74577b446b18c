"""The tables of a GPU."""

from collections.abc import Iterator
from typing import Any

from bench.tables.results import Results, number, speed
from bench.tables.training import lead


def _by_workload(steps: list[dict[str, Any]]) -> dict[str, Any]:
    return {each["workload"] + (f" ×{each['scale']}" if each["scale"] > 1 else ""): each for each in steps}


def gpu_steps(results: Results) -> Iterator[Any]:
    narrow = _by_workload(results.of("h100", "report", "steps in bfloat16"))
    others = (
        results.of("h100", "compiled"),
        results.of("h100", "tf32"),
        results.of("h100", "report", "steps in float32"),
    )
    columns = [narrow, *map(_by_workload, others)]
    yield "Workload", "bfloat16", "The same, over `torch.compile`", "tf32", "float32", "MB in bfloat16"
    for name, step in narrow.items():
        cells = [f"{speed(lead(each[name]))} {number(each[name]['numbaformer']['ms'])}" for each in columns]
        yield name, *cells, f"{step['numbaformer']['mb']:,} / {step['pytorch']['mb']:,}"


def gpu_generation(results: Results) -> Iterator[Any]:
    yield "Tokens a second, ours / transformers'", "1 row", "32 rows"
    for precision in ("bfloat16", "float32"):
        found = results.of("h100", "report", f"generation in {precision}")
        yield precision, *(f"{each['numbaformer']:,} / {each['transformers']:,}" for each in found)
