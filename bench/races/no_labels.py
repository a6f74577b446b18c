"""Classifiers from labels' names, with no labelled row or few: `python -m bench.races.no_labels DATA`.

Each starts from MiniLM with no other option, and `--rounds` counts the seeded samples of the texts. Beside it
stands k-means on the same embeddings, from the names. Results are added to those in `--out`.
"""

import csv
import gzip
import json
import logging
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.labelled import rows_of, written
from bench.races.quality import MINILM

# Each job's set, its texts with no label, and its rows with one.
JOBS = {
    "banking77": ("banking77", 3000, 0),
    "banking77, 154 labelled": ("banking77", 3000, 154),
    "banking77, 770 labelled": ("banking77", 3000, 770),
    "sst2": ("sst2", 1500, 0),
    "xquad": ("xquad", 600, 0),
    "e2e": ("e2e", 700, 0),
}


def named_rows(name: str, data: Path) -> tuple[list[Any], list[Any]]:
    """To train on, and to score, with labels that are words."""
    if name == "xquad":  # questions, by the titles of their articles
        files = (data / f"xquad/{part}.en.json.gz" for part in ("train", "valid"))
        articles = [each for file in files for each in json.loads(gzip.decompress(file.read_bytes()))["data"]]
        rows = [
            (q["question"], each["title"]) for each in articles for p in each["paragraphs"] for q in p["qas"]
        ]
    elif name == "e2e":  # descriptions of restaurants, by where they are
        with gzip.open(data / "e2e/train.csv.gz", "rt", encoding="utf-8") as file:
            table = list(csv.DictReader(file))
        areas = "city centre", "riverside"
        rows = [(row["ref"], area) for row in table for area in areas if f"area[{area}]" in row["mr"]]
    else:
        words = {"0": "negative", "1": "positive"}
        train, test = (
            [(text, words.get(label, label)) for text, label in part] for part in rows_of(name, data)
        )
        return train, test
    return [row for i, row in enumerate(rows) if i % 3], rows[::3]


def k_means(encoder: Any, labels: list[str], texts: list[str], test: list[Any]) -> float:
    from sklearn.cluster import KMeans

    start = encoder.embed([label.replace("_", " ") for label in labels])
    clusters = KMeans(len(labels), init=start, n_init=1).fit(encoder.embed(texts))
    found = clusters.predict(encoder.embed([text for text, _ in test]))
    return 100 * float(np.mean([labels[i] == label for i, (_, label) in zip(found, test, strict=True)]))


def measure(job: str, options: Any) -> dict[str, Any]:
    name, unlabelled, labelled = JOBS[job]
    train, test = named_rows(name, options.data)
    labels, encoder = sorted({label for _, label in train}), nf.load(MINILM)
    test_file = written(test, options.runs / "test.jsonl")
    found: dict[str, Any] = {
        "labels": len(labels),
        "names": encoder.evaluate(test_file, labels=labels)["accuracy"],
    }
    for seed in range(options.rounds):
        rows = [
            train[i] for i in np.random.default_rng(seed).permutation(len(train))[: labelled + unlabelled]
        ]
        table = [(text, label if i < labelled else "") for i, (text, label) in enumerate(rows)]
        shutil.rmtree(out := options.runs / "no-labels", ignore_errors=True)
        file, start = written(table, options.runs / "train.jsonl"), time.perf_counter()
        pipe = nf.train("classify", file, labels=labels, out=out, from_=MINILM, seed=seed, progress=False)
        seconds, scores = time.perf_counter() - start, pipe.evaluate(test_file)
        result = {"accuracy": scores["accuracy"], "ece": scores["ece"], "seconds": seconds}
        if not labelled:
            result["k-means"] = k_means(encoder, labels, [text for text, _ in rows], test)
        found |= {"unlabelled": len(rows) - labelled, "labelled": labelled}
        found.setdefault("seeds", []).append({key: round(value, 1) for key, value in result.items()})
    return found


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.set_defaults(rounds=3)
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
