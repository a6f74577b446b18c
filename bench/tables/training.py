"""The tables of training on a processor."""

from collections.abc import Iterator
from itertools import product
from statistics import mean
from typing import Any

from bench.tables.results import MACHINES, Results, number, span, speed, with_spread

_SCORES = {"bleu": "BLEU", "f1": "F1", "accuracy": "accuracy", "loss": "loss"}
_JOBS = {
    "multi30k": "Multi30k English-German: `translate`, `tiny`, 10 epochs",
    "sst2": "SST-2: `classify`, MiniLM, 2 epochs",
    "sick": "SICK: `classify`, MiniLM, 3 epochs",
    "wnut17": "WNUT-17: `tag`, MiniLM, 5 epochs",
    "shakespeare": "Tiny Shakespeare: `lm`, characters, 2,000 steps",
}


def lead(step: dict[str, Any]) -> float:
    return step["pytorch"]["ms"] / step["numbaformer"]["ms"]


def steps(results: Results) -> Iterator[Any]:
    yield "Machine", "mt-tiny", "mt-base", "finetune", "lm-small", "lm-long", "Memory", "Spread"
    for machine, limit, precision in product(
        sorted(MACHINES), ("-avx2", ""), ("float32", "bfloat16", "int8")
    ):
        if not results.read(machine, precision + limit):
            continue
        found = results.of(machine, precision + limit)
        ours = [each["numbaformer"] for each in found]
        yield (
            f"{MACHINES[machine]}, {precision}" + (", AVX2" if limit else ""),
            *(f"{speed(lead(each))} {number(each['numbaformer']['ms'])}" for each in found),
            span((each["numbaformer"]["mb"] / each["pytorch"]["mb"] for each in found), ".2f"),
            f"{max((max(each['rounds_ms']) - min(each['rounds_ms'])) / each['ms'] for each in ours):.0%}",
        )


def cores(results: Results) -> Iterator[Any]:
    narrow = results.of("h100", "scaling-bfloat16")
    yield "Workload", "1 thread", "4", "16", "16, AMX", "Our speed-up"
    for name, by_count in results.of("h100", "scaling").items():
        one, four, all_cores = (by_count[count] for count in ("1", "4", "16"))
        amx = narrow[name]["16"]
        peer = min(amx["pytorch"]["ms"], all_cores["pytorch"]["ms"])
        leads = lead(one), lead(four), lead(all_cores), peer / amx["numbaformer"]["ms"]
        yield name, *map(speed, leads), number(one["numbaformer"]["ms"] / all_cores["numbaformer"]["ms"])


def ops(results: Results) -> Iterator[Any]:
    by_op: dict[str, list[Any]] = {}
    for case in results.latest("kernels"):
        by_op.setdefault(case["op"].split()[0], []).append(case)
    yield "Op", "Forward", "Backward"
    for name, cases in by_op.items():
        yield (
            name,
            *(span((lead(case[way]) for case in cases), ".1f") + "×" for way in ("forward", "backward")),
        )


def footprint(results: Results) -> Iterator[Any]:
    def found(name: str) -> Any:
        return results.latest("footprint", name)

    cold, warm = (found(f"first step, {cache} cache, s") for cache in ("empty", "warm"))
    by_step, commands = found("MB by step"), found("first commands, s")
    attention = [found(f"attention over {tokens}, MB")["backward"] for tokens in (1024, 4096, 16384)]
    yield "Measure", "Result"
    yield "Through mt-tiny's first step: kernel cache empty, warm", f"{cold:.1f}, {warm:.1f} s"
    yield "SmolLM2's `predict` in int8, likewise", "{}, {} s".format(*commands["predict"])
    yield "`demo`, likewise", "{}, {} s".format(*commands["demo"])
    yield "mt-tiny after 100, 1,000 steps", f"{by_step['100']}, {by_step['1000']} MB"
    yield "Attention over 1,024, 4,096, 16,384 tokens", "{}, {}, {} MB".format(*attention)


def scores(results: Results) -> Iterator[Any]:
    yield "Job", "Score", "Seconds"
    for name, job in _JOBS.items():
        found = results.latest("quality", name)
        key = next(key for key in _SCORES if key in found)
        yield job, f"{_SCORES[key]} {number(found[key])}", number(found["seconds"])


def samples(results: Results) -> Iterator[Any]:
    yield "Rows a label", "Regression", "numbaformer", "ECE"
    found = results.latest("samples", "sst2")
    for count in ("5", "10", "50"):
        own = [each for name, each in found.items() if name.split()[0] == count]
        yield count, *(f"{mean(each[key] for each in own):.1f}" for key in ("frozen", "accuracy", "ece"))


def tuning(results: Results) -> Iterator[Any]:
    def row(job: str, ours: dict[str, Any], peer: dict[str, Any], score: str) -> tuple[str, ...]:
        memory = " / ".join(number(side["mb"]) if "mb" in side else "–" for side in (ours, peer))
        seconds = f"{speed(peer['seconds'] / ours['seconds'])} {number(ours['seconds'])}"
        return job, f"{ours[score]:.1f} / {peer[score]:.1f}", seconds, memory

    yield "Job", "Score", "Speed, seconds", "MB"
    for name, job in (("t5", "t5-small, 3,000 Multi30k pairs; BLEU"), ("lora", "SmolLM2, LoRA, E2E; BLEU")):
        found = results.latest("writers", name)
        yield row(job, found["numbaformer"], found["transformers"], "bleu")
    found = results.latest("little-data", "sick-embed")
    yield row("MiniLM, `embed`, SICK; Spearman", found, found["peer"], "spearman")


def ranks(results: Results) -> Iterator[Any]:
    links = {"One host": results.latest("cluster", "measured")}
    links |= {f"1 Gbit/s, {mpi}": found for mpi, found in results.latest("hosts").items()}
    yield "Link", "Speed", "1 rank, ms", "2 ranks, ms", "Reducing, ms", "Waiting, ms"
    for link, found in links.items():
        times = (with_spread(found[part]["rounds_ms"]) for part in ("one", "several", "reducing", "waiting"))
        yield link, speed(found["speed"]), *times


def estimate(results: Results) -> Iterator[Any]:
    yield (
        "Workload",
        "Gradient",
        "Link",
        "The same batch, on 2 / 8 / 64 nodes",
        "A batch a node, on 2 / 8 / 64 nodes",
    )
    for each in results.latest("cluster", "estimated"):
        speeds = (" / ".join(map(number, each[batch])) for batch in ("same_batch", "grown_batch"))
        yield each["workload"], f"{each['gradient_mb']} MB", f"{each['gigabits']} Gbit", *speeds
