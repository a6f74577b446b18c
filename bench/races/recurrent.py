"""Races a Transformer, an LSTM and an RNN of one size on Multi30k: `python -m bench.races.recurrent DATA`.

After each epoch the clock stops while the validation set is translated greedily. The epoch with the best BLEU
is then scored on test2016, natively and through its ONNX export. Results are added to those in `--out`.
`--sweep` instead trains briefly at each rate, and reports the validation loss.
"""

import json
import logging
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

import numbaformer as nf
from bench import datasets, sides
from numbaformer.data.sources import Reading
from numbaformer.tasks.translate import Translate

RACERS = {  # the preset, the label and the colour
    "transformer": ("tiny", "Transformer", "#2b6cb0"),
    "lstm": ("lstm", "LSTM", "#dd6b20"),
    "rnn": ("rnn", "Simple RNN", "#718096"),
}


def train(name: str, files: list[Path], valid: list[Path], out: Path, options: Any, **settings: Any) -> Any:
    shared = {"preset": RACERS[name][0], "threads": options.threads, "precision": options.precision}
    shared |= {"sampled_softmax": 0, "hold": 0.0, "weight_decay": 0.01}
    shared |= {"layers": 4, "lr": 3e-3, "warmup": 400} if name == "transformer" else {}
    return nf.train("translate", files, valid=valid, out=out, progress=False, **shared | settings)


def validation_losses(folder: Path) -> list[float]:
    history = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return [round(step["valid_loss"], 4) for step in history if "valid_loss" in step]


def race(name: str, data: datasets.Files, options: Any) -> dict[str, Any]:
    (files, valid, test), out, usual_dataset = data, options.runs / name, Translate.dataset
    curve: list[dict[str, float]] = []
    with TemporaryDirectory() as scratch:  # compiles the kernels
        train(name, valid, valid, Path(scratch, "run"), options, steps=2)

    def timed_dataset(task: Translate, *arguments: Any) -> Any:
        dataset = usual_dataset(task, *arguments)
        start = time.perf_counter()

        def selection_metric(engine: Any) -> tuple[str, float]:
            nonlocal start
            seconds = time.perf_counter() - start
            bleu = task.evaluate(engine, valid, Reading())["bleu"]
            curve.append({"minutes": round(seconds / 60, 3), "bleu": round(bleu, 2)})
            print(name, curve[-1], flush=True)
            start = time.perf_counter() - seconds
            return "bleu", bleu

        return dataset._replace(selection_metric=selection_metric)

    with patch.object(Translate, "dataset", timed_dataset):
        pipe = train(name, files, valid, out, options, epochs=options.epochs)
    nf.export.to_onnx(pipe, exported := f"{out}-onnx")
    return {
        "parameters": sum(parameter.size for parameter in pipe.model.parameters().values()),
        "lr": tomllib.loads((out / "run.toml").read_text("utf-8"))["lr"],
        "minutes": curve[-1]["minutes"],
        "bleu": round(pipe.evaluate(test)["bleu"], 2),
        "bleu_in_onnx": round(nf.load(exported, threads=options.threads).evaluate(test)["bleu"], 2),
        "epochs": [point | {"loss": loss} for point, loss in zip(curve, validation_losses(out), strict=True)],
    }


def sweep(name: str, data: datasets.Files, options: Any, rate: float) -> float:
    with TemporaryDirectory() as scratch:
        train(name, *data[:2], out := Path(scratch, "run"), options, steps=options.steps, lr=rate)
        return validation_losses(out)[-1]


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for name, (_, label, colour) in RACERS.items():
        if result := results.get(name):
            minutes, bleu = ([0, *(point[key] for point in result["epochs"])] for key in ("minutes", "bleu"))
            # Epochs are equal work, so the median time is free of a shared machine's slow spells.
            minutes = np.median(np.diff(minutes)) * np.arange(len(minutes))
            label += f", {result['parameters'] / 1e6:.1f}M parameters: {result['bleu']:.1f} on test2016"
            axes.plot(minutes, bleu, color=colour, marker="o", markersize=3.5, label=label)
    axes.set(
        xlabel="Minutes of training (a dot for each epoch, at the median epoch's pace)",
        ylabel="Validation BLEU, greedy",
    )
    axes.set(xlim=0, ylim=0)
    axes.set_title("Multi30k, English to German", fontsize=10)
    axes.legend(frameon=False, loc="lower right", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds multi30k/")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the models")
    parser.add_argument(
        "--only", nargs="*", choices=list(RACERS), default=list(RACERS), help="none only draws"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--chart", type=Path, help="where to draw the results, such as docs/race.svg")
    parser.add_argument("--sweep", nargs="+", type=float, metavar="RATE", help="the learning rates to try")
    parser.add_argument("--steps", type=int, default=600, help="of each run in a sweep")
    options = parser.parse_args()
    logging.getLogger("numbaformer").setLevel(logging.ERROR)  # early epochs' translations never end
    data, results = datasets.files("multi30k", options.data, options.runs), sides.saved(options)
    for name in options.only:
        for rate in options.sweep or ():
            losses = results.setdefault(f"{name}, validation loss after {options.steps} steps", {})
            losses[str(rate)] = sweep(name, data, options, rate)
            print(name, losses, flush=True)
            sides.save(options, results)
        if not options.sweep:
            results[name] = race(name, data, options)
            print(name, results[name], flush=True)
            sides.save(options, results)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
