"""The tables of training on a processor."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from bench.tables.results import MACHINES, Results, number, span, speed, with_spread

_METRICS = {"bleu": "BLEU", "f1": "F1", "micro_f1": "F1", "spearman": "Spearman"}
_JOBS = {
    "multi30k": "Multi30k: `translate`, `tiny`, 10 epochs",
    "shakespeare": "Shakespeare: `lm`, `tiny`, 2,000 steps",
    "shakespeare-gated": "The same with SwiGLU",
    "sst2": "SST-2: `classify`, 2 epochs",
    "sick": "SICK: `classify`, 3 epochs",
    "wnut17": "WNUT-17: `tag`, 5 epochs",
    "banking77-10": "Banking77, ten rows a label",
    "nlupp": "NLU++, several labels",
    "sick-score": "SICK: `score`",
    "sick-embed": "SICK: `embed`",
    "t5": "t5-small, 3,000 Multi30k pairs",
    "lora": "SmolLM2, LoRA, E2E",
}
# Each row of the table of steps: the machine, its file, and our precision.
STEPS = (
    ("zen3", "int8", "int8"),
    ("zen3", "int8", "float32"),
    ("zen5", "float32", "float32"),
    ("zen5", "bfloat16", "bfloat16"),
)


def lead(step: dict[str, Any]) -> float:
    return step["pytorch"]["ms"] / step["numbaformer"]["ms"]


def step_sides(step: dict[str, Any], precision: str) -> tuple[Any, Any]:
    """Ours and PyTorch's. A race may hold a second precision of ours, beside the one that names its file."""
    return step.get(f"numbaformer {precision}", step["numbaformer"]), step["pytorch"]


def steps(results: Results) -> Iterator[Any]:
    yield "Machine", "mt-tiny", "mt-base", "finetune", "lm-small", "lm-long", "Memory", "Spread"
    for machine, name, precision in STEPS:
        pairs = [step_sides(step, precision) for step in results.of(machine, name)]
        memory = [ours["mb"] / peer["mb"] for ours, peer in pairs if "mb" in ours]
        spreads = [(max(ours["rounds_ms"]) - min(ours["rounds_ms"])) / ours["ms"] for ours, _ in pairs]
        yield (
            f"{MACHINES[machine]}, {precision}",
            *(f"{speed(peer['ms'] / ours['ms'])} {number(ours['ms'])}" for ours, peer in pairs),
            span(memory, ".2f") if memory else "",
            f"{max(spreads):.0%}",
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
    reports = [results.of(machine, "precisions") for machine in results.machines("precisions")]

    once = results.latest("quality")  # in float32, with the default seed

    def over_seeds(job: str, precision: str) -> list[float]:
        by_seed = {}
        for report in reports:
            by_seed |= report.get(job, {}).get(precision, {})
        return list(by_seed.values())

    def cell(values: list[float], form: str) -> str:
        if not values:
            return ""
        return format(mean(values), form) + (f" ({span(values, form)})" if len(values) > 1 else "")

    yield "Job", "Score", "int8", "float32"
    for name, job in _JOBS.items():
        metric = next(report[name]["metric"] for report in reports if name in report)
        exact = over_seeds(name, "float32") or ([once[name][metric]] if name in once else [])
        form = ".3f" if metric == "loss" else ".1f"
        yield job, _METRICS.get(metric, metric), cell(over_seeds(name, "int8"), form), cell(exact, form)


def commands(results: Results) -> Iterator[Any]:
    titles = _JOBS | {"hotels-100": "200 Chinese hotel reviews, multilingual MiniLM"}
    yield "Job", "Score", "Seconds", "MB"
    for name, found in results.latest("commands").items():
        ours = found["numbaformer"]
        yield titles[name], f"{ours['score']:.1f}", number(ours["seconds"]), number(ours["mb"])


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
