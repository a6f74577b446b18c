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
_EXPORT_SCORES = {"MiniLM": "cosine", "DistilBERT": "accuracy", "t5-small": "BLEU", "SmolLM2": "perplexity"}


def _sides(found: list[dict[str, Any]], precision: str) -> dict[str, Any]:
    return {each["side"]: each for each in found if each["precision"] == precision}


def jobs(results: Results) -> Iterator[Any]:
    yield "Job", "Precision", "A second", "Speed", "Peer"
    for name, job in _JOBS.items():
        for precision in ("float32", "int8"):
            sides = _sides(results.latest("inference", name), precision)
            ours = sides.get("numbaformer, no speculation") or sides["numbaformer"]
            peers = [
                each for side, each in sides.items() if not side.startswith(("numbaformer", "our export"))
            ]
            peer = max(peers, key=lambda each: each["per_second"])
            yield (
                job if precision == "float32" else "",
                precision,
                with_spread(ours["rounds"]),
                speed(ours["per_second"] / peer["per_second"]),
                peer["side"].split(",")[0],
            )


def rounding(results: Results) -> Iterator[Any]:
    cosines, bleu = results.latest("rounding", "MiniLM"), results.latest("rounding", "t5-small")
    yield "int8 beside float32", *cosines
    for model in ("distilgpt2", "SmolLM2"):
        found = results.latest("rounding", model).values()
        yield f"{model}'s perplexity", *(f"{each['int8'] / each['float32'] - 1:+.1%}" for each in found)
    yield "MiniLM's mean cosine", *(f"{each['mean']:.4f}" for each in cosines.values())
    change = f"{bleu['int8'] - bleu['float32']:+.1f}"
    yield "t5-small's BLEU", *(change if kind == "German" else "" for kind in cosines)


def public_export(results: Results) -> Iterator[Any]:
    yield "MiniLM", "One sentence", "Batches"
    for name, held in (("public-export", ""), ("public-export-avx2", ", ours held to AVX2")):
        for precision, found in results.latest(name).items():
            yield precision + held, *(speed(found[size]["speed"]) for size in ("one", "batch"))


def tasks(results: Results) -> Iterator[Any]:
    yield "Task", "One", "Many", "Long"
    ways = {"Python": "peer", "server": "peer", "command": "peer's command"}
    for task, found in results.latest("tasks").items():
        if task != "batching":
            sizes = (found[size] for size in ("one", "many", "long"))
            ratios = ([ms[peer] / ms[way] for way, peer in ways.items() if way in ms] for ms in sizes)
            yield f"`{task}`", *("/".join(f"{ratio:.1f}" for ratio in each) for each in ratios)


def batching(results: Results) -> Iterator[Any]:
    found = dict(results.latest("tasks", "batching"))
    yield "Job", "Over", "Speed"
    yield (
        "`predict` on 69 prompts with answers of unequal lengths",
        "Fixed batches",
        speed(found.pop("unequal answers")),
    )
    for name, gain in found.items():
        yield (
            f"A lone client who asks for {name}",
            "`/predict`, with no speculation or prefix cache",
            speed(gain),
        )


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


def held_sampling(results: Results) -> Iterator[Any]:
    yield "Job", "Ended", "Valid", "Tokens a second", "With no schema", "Speed"
    jobs = {
        "seeded": "200 seeded schemas and prompts, 32 at once",
        "alone": "12 of them, one at a time",
        "text": "32 long strings at once, of which nothing is forced",
    }
    for job, name in jobs.items():
        found = results.latest("structured", job)
        held, free = found["held"], found["free"]
        ratio = speed(median(held) / median(free))
        yield name, found["ended"], found["valid"], with_spread(held), with_spread(free), ratio


def held_fields(results: Results) -> Iterator[Any]:
    yield "SmolLM2", "Schema", "`valid_json`", "`field_f1`", "`exact_match`"
    for name, scores in results.latest("structured", "e2e").items():
        model, way = name.split(", ")
        yield model.capitalize(), "Yes" if way == "held" else "No", *scores.values()


def held_serving(results: Results) -> Iterator[Any]:
    yield "Clients", "Answers a second", "llama.cpp", "Speed", "`field_f1`, ours / theirs"
    for clients in (1, 8):
        ours, peer = results.latest("structured", f"server-{clients}").values()
        rates = ours["answers_a_second"], peer["answers_a_second"]
        scores = f"{ours['field_f1']} / {peer['field_f1']}"
        yield clients, *map(with_spread, rates), speed(median(rates[0]) / median(rates[1])), scores


def exports(results: Results) -> Iterator[Any]:
    yield "Model", "Precision", "Batches", "One", "Long", "MB", "Score"
    for model, metric in _EXPORT_SCORES.items():
        found = results.latest("exports", model)
        for precision in ("float32", "int8", "int4"):
            if ours := found.get(f"ours {precision}"):
                peer = found[f"peer {precision.replace('int4', 'int8')}"]
                kinds = "batches", "one", "long"
                speeds = (
                    speed(peer[kind]["ms"] / ours[kind]["ms"]) if kind in ours else "" for kind in kinds
                )
                scores = f"{metric} {ours['score']:.4g} / {peer['score']:.4g}"
                yield model, precision, *speeds, f"{ours['mb']:.1f} / {peer['mb']:.1f}", scores
