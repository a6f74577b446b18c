"""Races ONNX Runtime, OpenVINO and CTranslate2: `python -m bench.races.inference DATA TRANSLATOR`.

TRANSLATOR is a Multi30k model. It needs `pip install ctranslate2 openvino nncf`. Each side runs in a
process of its own, in turns, from text to result. A peer's fastest settings count, and its results must
agree with ours before it is timed. Results are added to those in `--out`.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench import datasets, sides
from bench.peers import inference as inference_sides
from bench.peers.inference import GPT2, NEW_TOKENS, Side
from numbaformer.data.lines import read_lines
from numbaformer.tasks.translate import score

PROMPT = "The history of the city begins with"
# Searches break ties and stop differently, and int8 rounds differently, so text may part ways.
LEAST_AGREEMENT = {"embed": (0.9999, 0.9), "generate": (1.0, 0.0), "translate": (0.9, 0.5)}


@cache
def _opened(side: Side) -> Any:
    return side.open(*side.arguments)


def timed(side: Side, texts: list[str]) -> tuple[float, Any]:
    work, start = _opened(side), time.perf_counter()
    results = work(texts)
    return time.perf_counter() - start, results


def agreement(job: str, found: Any, expected: Any) -> float:
    """The mean cosine of vectors; the share of a text before it first differs; the share of equal lines."""
    if job == "embed":
        return float(np.mean((found * expected).sum(1)))
    if job == "generate":
        return next(
            (i for i, pair in enumerate(zip(found[0], expected[0], strict=False)) if pair[0] != pair[1]),
            len(expected[0]),
        ) / len(expected[0])
    return float(np.mean([a == b for a, b in zip(found, expected, strict=True)]))


def race(
    job: str, entrants: list[Side], texts: list[str], references: list[str], rounds: int
) -> list[dict[str, Any]]:
    """The first entrant is ours in float32."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in entrants}
        outputs = {side: pool.submit(timed, side, texts).result()[1] for side, pool in pools.items()}
        results = {}
        for side, found in outputs.items():
            share = agreement(job, found, outputs[entrants[0]])
            if share < LEAST_AGREEMENT[job][side.precision != "float32"]:
                raise SystemExit(f"{job}: {side.name} in {side.precision} agrees with us only to {share:.4f}")
            results[side] = {"side": side.name, "precision": side.precision, "agreement": round(share, 4)}
            results[side] |= {"bleu": round(score(found, references)["bleu"], 2)} if references else {}
        amount, rates = NEW_TOKENS if job == "generate" else len(texts), {side: [] for side in entrants}
        for _ in range(rounds):
            for side, pool in pools.items():
                time.sleep(0.2)  # until the last side's threads stop spinning
                rates[side].append(round(amount / pool.submit(timed, side, texts).result()[0], 1))
    return [
        {**results[side], "per_second": statistics.median(rates[side]), "rounds": rates[side]}
        for side in entrants
    ]


def speculation_gains(prompts: list[str], precision: str, threads: int) -> list[float]:
    """For each prompt, our speed over our speed with no speculation, in one turn each."""
    both = (
        Side("", precision, inference_sides.ours, ("generate", GPT2, precision, threads)),
        Side("", precision, inference_sides.without_speculation, (precision, threads)),
    )
    gains = []
    for prompt in [PROMPT, *prompts]:  # the first warms up
        (speculative, found), (plain, expected) = (timed(side, [prompt]) for side in both)
        if found != expected:
            raise SystemExit(f"speculation changed what follows {prompt!r}")
        gains.append(round(plain / speculative, 2))
    return gains[1:]


def print_race(job: str, results: list[dict[str, Any]]) -> None:
    ours = {each["precision"]: each["per_second"] for each in results if each["side"] == "numbaformer"}
    for each in results:
        precision, rate, rounds = each["precision"], each["per_second"], each["rounds"]
        spread, ratio = f"{rate:,.1f} ({min(rounds):,.1f}–{max(rounds):,.1f})", ours[precision] / rate
        sides.print_row(
            job, each["side"], precision, spread, f"{ratio:.2f}×", each["agreement"], each.get("bleu", "")
        )


def main() -> None:
    parser, jobs = sides.parser(__doc__), [*LEAST_AGREEMENT, "speculation"]
    parser.add_argument("data", type=Path)
    parser.add_argument("translator", type=Path)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    options = parser.parse_args()
    results = sides.saved(options) | {
        "versions": {name: version(name) for name in ("onnxruntime", "openvino", "nncf", "ctranslate2")}
    }
    sides.print_row("Job", "Side", "Precision", "A second", "Ours over it", "Agreement", "BLEU", heading=True)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        sources, references = (
            [*read_lines(path)] for path in datasets.files("multi30k", options.data, scratch)[2]
        )
        rows = read_lines(datasets.files("sst2", options.data, scratch)[2][0])
        texts = {
            "embed": [row.partition("\t")[2] for row in rows],
            "generate": [PROMPT],
            "translate": sources,
        }
        for job in options.only:
            if job == "speculation":
                prompts = sources[:10] + texts["embed"][:10]
                results[job] = {
                    each: speculation_gains(prompts, each, options.threads)
                    for each in ("float32", "int8", "int4")
                }
                print(results[job])
            else:
                entrants = inference_sides.prepare(
                    job, options.translator, scratch, options.threads, texts[job]
                )
                results[job] = race(
                    job, entrants, texts[job], references * (job == "translate"), options.rounds
                )
                print_race(job, results[job])
            sides.save(options, results)


if __name__ == "__main__":
    main()
