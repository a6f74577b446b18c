"""Scores over seeds, in each precision of training: `python -m bench.races.precisions DATA`.

`--precision auto` chooses int8 only for the kinds of job that keep their score here. Each job is the `train`
command of `quality`, `little_data` or `writers`. Runs that `--out` already holds are not repeated.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bench import datasets, sides
from bench.races import little_data, quality, writers
from bench.races.quality import command

GATED = "--activation swiglu --rms-norm"


class Job(NamedTuple):
    words: list[Any]  # of the `train` command
    score: Callable[[Path], dict[str, Any]]  # of a trained model


def _evaluate(files: list[Path], model: Path) -> dict[str, Any]:
    return json.loads(command("evaluate", model, *files, "--json")[0])


def _whole_set(name: str, options: Any, more: str = "") -> Job:
    task, data, settings = quality.RUNS[name]
    train, valid, test = datasets.files(data, options.data, options.runs)
    return Job([task, *train, "--valid", *valid, *settings.split(), *more.split()], partial(_evaluate, test))


def _little_data(name: str, options: Any) -> Job:
    task, base, train, test = little_data.prepare(name, options)
    return Job([task, train, "--from", base], partial(_evaluate, [test]))


def _writer(name: str, options: Any) -> Job:
    task, *words = writers.JOBS[name]
    return Job(
        [task, writers.table_for(name, options), *words],
        lambda model: writers.score(model, name, options.data),
    )


JOBS = {  # each one's metric, and how to make it
    "shakespeare": ("loss", partial(_whole_set, "shakespeare")),
    "shakespeare-gated": ("loss", partial(_whole_set, "shakespeare", more=GATED)),
    "multi30k": ("bleu", partial(_whole_set, "multi30k")),
    "sst2": ("accuracy", partial(_whole_set, "sst2")),
    "sick": ("accuracy", partial(_whole_set, "sick")),
    "wnut17": ("f1", partial(_whole_set, "wnut17")),
    "banking77-10": ("accuracy", partial(_little_data, "banking77-10")),
    "hotels-100": ("accuracy", partial(_little_data, "hotels-100")),
    "nlupp": ("micro_f1", partial(_little_data, "nlupp")),
    "sick-score": ("spearman", partial(_little_data, "sick-score")),
    "sick-embed": ("spearman", partial(_little_data, "sick-embed")),
    "t5": ("bleu", partial(_writer, "t5")),
    "lora": ("bleu", partial(_writer, "lora")),
}


def run(name: str, precision: str, seed: int, options: Any) -> float:
    metric, make = JOBS[name]
    job, out = make(options), options.runs / f"{name}-{precision}-{seed}"
    shutil.rmtree(out, ignore_errors=True)
    settings = "--precision", precision, "--seed", seed, "--threads", options.threads
    command("train", *job.words, *settings, "--out", out)
    return round(job.score(out)[metric], 3)


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    results = sides.saved(options)
    for name in options.only:
        for precision in options.precisions:
            scores = results.setdefault(name, {"metric": JOBS[name][0]}).setdefault(precision, {})
            for seed in options.seeds:
                if str(seed) not in scores:
                    scores[str(seed)] = run(name, precision, seed, options)
                    sides.save(options, results)
            print(name, precision, scores, flush=True)


if __name__ == "__main__":
    main()
