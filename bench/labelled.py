"""The labelled rows that `bench.races.little_data` and `bench.races.samples` draw from.

A row is its texts and then its target. Those of `NLTK` need `pip install nltk` and `python -m nltk.downloader
qc subjectivity pros_cons reuters senseval product_reviews_1 rte`.
"""

import csv
import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

from bench.races.quality import MINILM

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NLTK = "trec", "subjectivity", "pros-cons", "reuters", "senses", "products", "rte"

_TOPICS = "earn", "acq", "crude", "trade", "money-fx", "interest", "ship", "sugar"
_SCORED = 800  # rows of a set that has no split of its own


def base_for(name: str) -> str:
    return MULTILINGUAL if name == "hotels" else MINILM


def rows_of(name: str, data: Path) -> tuple[list[Any], list[Any]]:
    """To train on, and to score."""
    if name in NLTK:
        rows = list(dict.fromkeys(row for row in _from_nltk(name) if row[0].strip()))
        rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
        return rows[_SCORED:], rows[:_SCORED]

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


def _from_nltk(name: str) -> list[Any]:
    from nltk import corpus

    if name == "trec":
        return [(text, label.partition(":")[0]) for label, text in corpus.qc.tuples("train.txt")]
    if name == "reuters":  # each story's headline
        stories = (
            (corpus.reuters.raw(each), corpus.reuters.categories(each)) for each in corpus.reuters.fileids()
        )
        return [
            (text.partition("\n")[0], topic)
            for text, (topic, *more) in stories
            if topic in _TOPICS and not more
        ]
    if name == "senses":  # of the word "interest", bar the two rarest
        uses = (each for each in corpus.senseval.instances("interest.pos") if each.senses[0][-1] not in "23")
        return [(" ".join(word[0] for word in each.context), each.senses[0][-1]) for each in uses]
    if name == "products":  # sentences whose opinions all have one sign
        lines = (line for review in corpus.product_reviews_1.reviews() for line in review.review_lines)
        signed = ((" ".join(line.sent), {score[0] for _, score in line.features}) for line in lines)
        return [(text, "1" if "+" in signs else "0") for text, signs in signed if len(signs) == 1]
    if name == "rte":
        return [
            (each.text, each.hyp, str(each.value))
            for each in corpus.rte.pairs(["rte3_dev.xml", "rte3_test.xml"])
        ]
    reader = corpus.subjectivity if name == "subjectivity" else corpus.pros_cons
    return [
        (" ".join(words), label) for label in reader.categories() for words in reader.sents(categories=label)
    ]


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
