"""Fine-tuning on little data, with no option but `--from`: `python -m bench.races.little_data DATA`.

Each job races its peer, from the start of a process to a saved model. The peers need `pip install setfit
"sentence-transformers[train]"`, in the Python that `--peer` names. Results are added to those in `--out`.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from bench import sides
from bench.labelled import base_for, rows_of, sample, written
from bench.races.quality import command

RACES = {  # the task, the data, and rows a label; of scores, rows in all
    "banking77-10": ("classify", "banking77", 10),
    "sst2-10": ("classify", "sst2", 10),
    "nlupp": ("classify", "nlupp", None),
    "sick-score": ("score", "relatedness", None),
    "sick-embed": ("embed", "relatedness", None),
    "sick-score-300": ("score", "relatedness", 300),
    "sick-embed-300": ("embed", "relatedness", 300),
    "hotels-100": ("classify", "hotels", 100),
}


def prepare(name: str, options: Any) -> tuple[str, str, Path, Path]:
    """The task, the base model, and the files to train on and to score."""
    task, data, count = RACES[name]
    train, test = rows_of(data, options.data)
    train = sample(train, count, 0) if count else train
    files = written(train, options.runs / "train.jsonl"), written(test, options.runs / "test.jsonl")
    return task, base_for(data), *files


def race(name: str, options: Any) -> dict[str, Any]:
    task, base, *files = prepare(name, options)
    out = options.runs / name
    shutil.rmtree(out, ignore_errors=True)
    words = "train", task, files[0], "--from", base, "--out", out, "--threads", options.threads
    cost = sides.measured("numbaformer", *words)
    scores = json.loads(command("evaluate", out, files[1], "--json")[0])
    result = cost | {k: round(v, 2) for k, v in scores.items() if isinstance(v, float)}
    if options.peer:
        peer, start = Path(__file__).parents[1] / "peers/little_data.py", time.time()
        words = [options.peer, "-P", peer, task, base, *files, out, str(options.threads)]
        done = subprocess.run(words, stdout=subprocess.PIPE, check=True, env=os.environ | sides.KEEP_MEMORY)
        theirs = json.loads(done.stdout.splitlines()[-1])
        result["peer"] = {"seconds": round(theirs.pop("saved_at") - start, 1), **theirs}
    return result


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--peer", metavar="PYTHON")
    options = parser.parse_args()
    sides.run_each(options, race)


if __name__ == "__main__":
    main()
