"""Score against minutes of training from nothing: `python -m bench.races.minutes DATA CHECKOUT`.

CHECKOUT is release 0.1.0, whose ten epochs set the time. Each other point is a finished run with `--minutes`
set to a share of that: today's defaults, that release's, and PyTorch with that release's model and recipe.
Results are added to those in `--out`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from bench import datasets, sides

TASKS = {"multi30k": "translate", "tatoeba_cmn_eng": "translate", "tinyshakespeare": "lm"}
SIDES = {"numbaformer": "#2b6cb0", "0.1.0": "#718096", "PyTorch": "#dd6b20"}
ROOT = Path(__file__).parents[2]


def run(checkout: Path, module: str, *words: object) -> str:
    environment = os.environ | (sides.KEEP_MEMORY if module != "numbaformer" else {})
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(
        command, stdout=subprocess.PIPE, check=True, cwd=checkout, env=environment
    ).stdout.decode()


def measure(name: str, side: str, budget: tuple[str, float], options: Any) -> dict[str, float]:
    """`minutes` are those of training, and `whole_minutes` the command's, with compiled kernels."""
    runs, checkout = options.runs.resolve(), options.checkout if side == "0.1.0" else ROOT
    train, valid, test = datasets.files(name, options.data.resolve(), runs)
    out, start = runs / f"{name}-{side}-{budget[1]}", time.perf_counter()
    if side == "PyTorch":
        seconds = float(run(ROOT, "bench.peers.minutes", out, budget[1], options.threads, *train, *valid))
    else:
        given = "train", TASKS[name], *train, "--valid", *valid, "--threads", options.threads
        if not (warm := runs / f"{name}-{side}-warm-up").exists():
            run(checkout, "numbaformer", *given, "--out", warm, "--steps", 2)
        start = time.perf_counter()
        run(checkout, "numbaformer", *given, "--out", out, *budget)
        seconds = json.loads((out / "times.jsonl").read_text().splitlines()[-1])["seconds"]
    whole = time.perf_counter() - start
    scores = json.loads(run(ROOT, "numbaformer", "evaluate", out, *test, "--json"))
    key = "bleu" if "bleu" in scores else "loss"
    return {
        "minutes": round(seconds / 60, 2),
        "whole_minutes": round(whole / 60, 2),
        key: round(scores[key], 3),
    }


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "minutes", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, len(results), figsize=(9, 3), layout="constrained", squeeze=False)
    for axes, name in zip(panels[0], (name for name in TASKS if name in results), strict=True):
        found = results[name]
        key = "bleu" if TASKS[name] == "translate" else "loss"
        for side, points in found.items():
            line = sorted((point["minutes"], point[key]) for point in points.values())
            axes.plot(*zip(*line, strict=True), color=SIDES[side], marker="o", label=side)
        axes.axhline(found["0.1.0"]["10 epochs"][key], color="black", linewidth=0.6, linestyle="--")
        axes.set(xlabel="Minutes of training", ylabel="BLEU, greedy" if key == "bleu" else "Loss")
        axes.set_xlim(0, 1.05 * found["0.1.0"]["10 epochs"]["minutes"])
        axes.set_title(name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0][0].legend(frameon=False, loc="lower right", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", nargs="*", choices=list(TASKS), default=list(TASKS), help="none only draws")
    parser.add_argument("--sides", nargs="*", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--shares", nargs="+", type=float, default=[0.125, 0.25, 0.5])
    parser.add_argument("--chart", type=Path, help="where to draw the results, such as docs/minutes.svg")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    results = sides.saved(options)

    def record(name: str, side: str, label: str, budget: tuple[str, float]) -> None:
        point = results.setdefault(name, {}).setdefault(side, {})[label] = measure(
            name, side, budget, options
        )
        print(name, side, label, point, flush=True)
        sides.save(options, results)

    for name in options.only:
        if name not in results:
            record(name, "0.1.0", "10 epochs", ("--epochs", 10))
        whole = results[name]["0.1.0"]["10 epochs"]["minutes"]
        for share in options.shares:
            for side in (side for side in options.sides if side != "PyTorch" or TASKS[name] == "translate"):
                record(name, side, f"{share:g} of the time", ("--minutes", round(share * whole, 2)))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
