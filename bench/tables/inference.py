"""The tables of inference on a processor."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from bench.tables.results import Results, number, speed, with_spread

_JOBS = {
    "embed": "MiniLM embeds sentences",
    "generate": "distilgpt2 writes tokens",
    "translate": "`tiny` translates sentences, 5 beams",
}


def _sides(found: list[dict[str, Any]], precision: str) -> dict[str, Any]:
    return {each["side"]: each for each in found if each["precision"] == precision}


def jobs(results: Results) -> Iterator[Any]:
    yield "Job", "Precision", "A second", "Speed", "Peer", "Export"
    for name, job in _JOBS.items():
        for precision in ("float32", "int8"):
            sides = _sides(results.latest("inference", name), precision)
            ours = sides.get("numbaformer, no speculation") or sides["numbaformer"]
            peers = [
                each for side, each in sides.items() if not side.startswith(("numbaformer", "our export"))
            ]
            peer = max(peers, key=lambda each: each["per_second"])
            export = sides.get("our export, opset 18")
            yield (
                job if precision == "float32" else "",
                precision,
                with_spread(ours["rounds"]),
                speed(ours["per_second"] / peer["per_second"]),
                peer["side"].split(",")[0],
                number(export["per_second"]) if export else "",
            )


def rounding(results: Results) -> Iterator[Any]:
    cosine = _sides(results.latest("inference", "embed"), "int8")["numbaformer"]["agreement"]
    translated = results.latest("inference", "translate")
    bleu = (_sides(translated, precision)["numbaformer"]["bleu"] for precision in ("float32", "int8"))
    yield "Score", "float32", "int8"
    yield "MiniLM's cosine with float32", 1, f"{cosine:.4f}"
    yield "The translator's BLEU", *(f"{score:.1f}" for score in bleu)
    for name, found in results.latest("inference", "int8").items():
        model, *measure = name.split(", ")
        model = model.rpartition("/")[2].partition("-")[0]
        yield f"{model}'s {', '.join(measure)}", f"{found['float32']:.1f}", f"{found['int8']:.1f}"


def llama(results: Results) -> Iterator[Any]:
    yield "Model", "Prefill", "Decode", "MB", "Perplexity"
    for name, model, precisions in (
        ("smollm2", "SmolLM2", ("float32", "int8", "int4")),
        ("1b", "1B", ("int8", "int4")),
    ):
        found = results.latest("llama", name)
        for precision in precisions:
            sides = _sides(found, precision)
            ours = sides["numbaformer"] | sides["numbaformer, no speculation"]
            theirs = _sides(found, precision.replace("float32", "float16"))
            peers = [each for side, each in theirs.items() if side.startswith("llama.cpp")]
            speeds = []
            for phase in ("reading", "writing"):
                best = max(median(peer[phase]) for peer in peers)
                speeds.append(f"{speed(median(ours[phase]) / best)} {number(median(ours[phase]))}")
            both = ours, peers[0]
            perplexity = " / ".join(
                f"{side['perplexity']['plays']:.1f}" for side in both if "perplexity" in side
            )
            yield (
                f"{model}, {precision}",
                *speeds,
                " / ".join(number(side["mb"]) for side in both),
                perplexity,
            )
            if wide := sides.get("numbaformer, no speculation, from a float32 file"):
                speeds = [number(median(wide[phase])) for phase in ("reading", "writing")]
                yield "From a float32 file", *speeds, number(wide["mb"]), ""


def long_context(results: Results) -> Iterator[Any]:
    sides = results.latest("long_context-avx2", "smollm2")
    peers = [rates for side, rates in sides.items() if side.startswith("llama.cpp")]
    yield "Job, in int4", "Tokens a second", "Speed"
    for job, rates in sides["numbaformer"].items():
        best = max(median(peer[job]) for peer in peers)
        yield job.capitalize(), with_spread(rates), speed(median(rates) / best)


def serving(results: Results) -> Iterator[Any]:
    yield "Clients", "Tokens a second", "First token, ms", "Answer's p99, ms"
    for name, rounds in results.latest("serving").items():
        side, clients = name.split(", ")
        if side == "numbaformer":
            keys = "tokens_a_second", "first_token_ms", "p99_ms"
            yield clients, *(number(median(each[key] for each in rounds)) for key in keys)
