"""Fine-tuning on little data, with no option but `--from`: `python -m bench.little_data DATA`.

`--samples` sets each classifier beside logistic regression on the frozen embeddings. Otherwise each job races
its peer, from the start of a process to a saved model. The peers need `pip install setfit
"sentence-transformers[train]"`, in the Python that `--peer` names. Results are added to those in `--out`.
"""

import csv
import gzip
import json
import logging
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.quality import MINILM, command

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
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


def rows_of(name: str, data: Path) -> tuple[list[Any], list[Any]]:
    """To train on, and to score. A row is its texts and then its target."""

    def read(part: int) -> list[Any]:
        plain = ("train", "valid")[part]
        path = {
            "banking77": f"banking77/{plain}.csv",
            "hotels": f"chnsenticorp_htl/{plain}.csv",
            "nlupp": f"nlupp_banking/{plain}.jsonl",
            "sst2": f"sst2/stsa.binary.{('train', 'dev')[part]}",
        }.get(name, f"sick/SICK_{('train', 'trial')[part]}.txt")
        with gzip.open(data / f"{path}.gz", "rt", encoding="utf-8", newline="") as file:
            if name == "sst2":
                return [(line[2:].strip(), line[0]) for line in file]
            if name == "nlupp":
                return [(each["text"], each["intents"]) for each in map(json.loads, file)]
            _, *rows = csv.reader(file, delimiter="\t" if "SICK" in path else ",")
        if "SICK" in path:
            return [(a, b, label if name == "sick" else float(score)) for _, a, b, score, label in rows]
        return [tuple(row[:: -1 if name == "hotels" else 1]) for row in rows if all(row)]

    return read(0), read(1)


def sample(rows: list[Any], count: int, seed: int) -> list[Any]:
    labels, random = (
        np.array([0 if isinstance(row[-1], float) else row[-1] for row in rows]),
        np.random.default_rng(seed),
    )
    chosen = [random.permutation(np.flatnonzero(labels == each))[:count] for each in np.unique(labels)]
    return [rows[i] for i in random.permutation(np.concatenate(chosen))]


def written(rows: list[Any], path: Path) -> Path:
    names = ["text", "label"] if len(rows[0]) == 2 else ["sentence1", "sentence2", "label"]
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path


def frozen_accuracy(encoder: Any, train: list[Any], test: list[Any], known: dict[str, Any]) -> float:
    """A pair's features are Sentence-BERT's: u, v, |u - v| and u · v. `known` keeps the test rows'."""
    from sklearn.linear_model import LogisticRegression

    def embedded(rows: list[Any]) -> Any:
        raw = (encoder.embed(column) for column in list(zip(*rows, strict=True))[:-1])
        u, *others = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in raw)
        return np.hstack([u, *(part for v in others for part in (v, abs(u - v), u * v))])

    if not known:
        known["test"] = embedded(test)
    fitted = LogisticRegression(C=100, max_iter=2000).fit(embedded(train), [row[-1] for row in train])
    return 100 * float(fitted.score(known["test"], [row[-1] for row in test]))


def samples(name: str, options: Any) -> dict[str, Any]:
    (train, test), base = rows_of(name, options.data), MULTILINGUAL if name == "hotels" else MINILM
    encoder, known, found = nf.load(base), dict[str, Any](), {}
    for count in (5, 10, 50):
        for seed in range(1 if name == "banking77" or count == 50 else options.rounds):
            shutil.rmtree(out := options.runs / "sample", ignore_errors=True)
            rows = sample(train, count, seed)
            pipe = nf.train(
                "classify", written(rows, options.runs / "train.jsonl"), out=out, from_=base, progress=False
            )
            scores = pipe.evaluate(written(test, options.runs / "test.jsonl"))
            result = {
                "frozen": frozen_accuracy(encoder, rows, test, known),
                **{k: scores[k] for k in ("accuracy", "ece")},
            }
            found[f"{count} a label, seed {seed}"] = result = {k: round(v, 1) for k, v in result.items()}
            print(name, count, seed, result, flush=True)
    return found


def race(name: str, options: Any) -> dict[str, Any]:
    (task, data, count), out = RACES[name], options.runs / name
    (train, test), base = rows_of(data, options.data), MULTILINGUAL if data == "hotels" else MINILM
    files = [
        written(rows, options.runs / f"{role}.jsonl")
        for role, rows in (("train", sample(train, count, 0) if count else train), ("test", test))
    ]
    shutil.rmtree(out, ignore_errors=True)
    words = "train", task, files[0], "--from", base, "--out", out, "--threads", options.threads
    cost = sides.measured("numbaformer", *words)
    scores = json.loads(command("evaluate", out, files[1], "--json")[0])
    result = cost | {k: round(v, 2) for k, v in scores.items() if isinstance(v, float)}
    if options.peer:
        peer, start = Path(__file__).with_name("little_data_peer.py"), time.time()
        words = [options.peer, "-P", peer, task, base, *files, out, str(options.threads)]
        done = subprocess.run(words, stdout=subprocess.PIPE, check=True, env=os.environ | sides.KEEP_MEMORY)
        theirs = json.loads(done.stdout.splitlines()[-1])
        result["peer"] = {"seconds": round(theirs.pop("saved_at") - start, 1), **theirs}
    return result


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the models")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--samples", action="store_true")
    parser.add_argument("--peer", metavar="PYTHON")
    options = parser.parse_args()
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    options.runs.mkdir(parents=True, exist_ok=True)
    results = sides.saved(options)
    for name in options.only or (["sst2", "sick", "hotels", "banking77"] if options.samples else RACES):
        results[name] = (samples if options.samples else race)(name, options)
        print(name, results[name], flush=True)
        sides.save(options, results)


if __name__ == "__main__":
    main()
