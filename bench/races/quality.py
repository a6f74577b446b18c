"""Trains each task on public data with the commands' defaults: `python -m bench.races.quality DATA`.

A time is the whole `train` command's, with its kernels compiled and its checkpoint downloaded beforehand.
With `--peer`, transformers repeats each fine-tuning of MiniLM. Results are added to those in `--out`.
"""

import json
import os
import subprocess
import sys
import time
import tomllib
from typing import Any

from bench import datasets, sides

MINILM, CHARACTERS = "sentence-transformers/all-MiniLM-L6-v2", "--tokenizer characters"
RUNS = {  # the task, the data, and the options; {runs} is the folder that holds the models
    "multi30k": ("translate", "multi30k", "--preset tiny --epochs 10"),
    "multi30k-bfloat16": ("translate", "multi30k", "--preset tiny --epochs 10 --precision bfloat16"),
    "tatoeba": ("translate", "tatoeba_cmn_eng", "--preset tiny --epochs 10"),
    "sst2": ("classify", "sst2", f"--from {MINILM} --epochs 2"),
    "sick": ("classify", "sick", f"--from {MINILM} --epochs 3"),
    "wnut17": ("tag", "wnut17", f"--from {MINILM} --epochs 5"),
    "shakespeare": ("lm", "tinyshakespeare", f"--preset tiny {CHARACTERS} --steps 2000 --batch-size 12"),
    "hotels-mlm": ("mlm", "chnsenticorp_htl", f"{CHARACTERS} --epochs 6"),
    "hotels-tuned": ("classify", "chnsenticorp_htl", "--from {runs}/hotels-mlm --epochs 2"),
    "hotels-scratch": ("classify", "chnsenticorp_htl", f"{CHARACTERS} --epochs 2"),
    "weibo-scratch": ("tag", "weibo_ner", f"{CHARACTERS} --epochs 15"),
    "weibo-tuned": ("tag", "weibo_ner", "--from {runs}/hotels-mlm --epochs 15"),
}


def command(*words: object, module: str = "numbaformer", **environment: str) -> tuple[str, float]:
    """Its standard output, and its seconds."""
    start, arguments = time.perf_counter(), [sys.executable, "-m", module, *map(str, words)]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, check=True, env=os.environ | environment)
    return done.stdout.decode(), round(time.perf_counter() - start, 1)


def measure(name: str, options: Any) -> dict[str, Any]:
    (task, data, settings), out = RUNS[name], options.runs / name
    train, valid, test = datasets.files(data, options.data, options.runs)
    words = [word.format(runs=options.runs) for word in settings.split()]
    _, seconds = command(
        "train", task, *train, "--valid", *valid, "--out", out, "--threads", options.threads, *words
    )
    scores = json.loads(command("evaluate", out, *test, "--json")[0])
    history = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    result = {
        "task": task,
        "options": settings,
        "seconds": seconds,
        "tokens": sum(step["tokens"] for step in history),
    }
    result |= {key: round(value, 3) for key, value in scores.items() if isinstance(value, float)}
    if name == "multi30k":
        command("export", out, "--out", f"{out}-onnx")
        native, exported = (
            command("predict", f"{out}{end}", test[0], "--beams", 5)[0].splitlines() for end in ("", "-onnx")
        )
        result["lines_equal_in_onnx"] = [
            sum(a == b for a, b in zip(native, exported, strict=True)),
            len(native),
        ]
        result["bleu_with_5_beams"] = round(
            json.loads(command("evaluate", out, *test, "--json", "--beams", 5)[0])["bleu"], 3
        )
        result["bare_steps_seconds"] = float(command(out, module="bench.bare_steps")[0])
    if options.peer and MINILM in settings:
        used = tomllib.loads((out / "run.toml").read_text("utf-8"))
        answer, seconds = command(json.dumps(used), module="bench.peers.tuning", **sides.KEEP_MEMORY)
        result["transformers"] = {"seconds": seconds, **json.loads(answer)}
    return result


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    sides.run_each(options, measure)


if __name__ == "__main__":
    main()
