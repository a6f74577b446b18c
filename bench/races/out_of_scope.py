"""Telling the texts that fit no label: `python -m bench.races.out_of_scope DATA`.

MiniLM learns every fourth label of Banking77 from ten rows each, with no other option. The validation rows of
the other labels are out of scope. `--rounds` counts the seeds. Results are added to those in `--out`.
"""

import csv
import gzip
import logging
import shutil
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.labelled import rows_of
from bench.races.quality import MINILM


def measure(_: str, options: Any) -> list[dict[str, float]]:
    from sklearn.metrics import roc_auc_score

    with gzip.open(options.data / "banking77/train_10.csv.gz", "rt", encoding="utf-8", newline="") as file:
        _, *rows = map(tuple, csv.reader(file))
    labels = sorted({label for _, label in rows})[::4]
    train, test = [row for row in rows if row[1] in labels], rows_of("banking77", options.data)[1]
    texts, is_known = [text for text, _ in test], np.array([label in labels for _, label in test])
    encoder = nf.load(MINILM)
    nearest = (encoder.embed(texts) @ encoder.embed([text for text, _ in train]).T).max(1)

    found = []
    for seed in range(options.rounds):
        shutil.rmtree(out := options.runs / "out-of-scope", ignore_errors=True)
        pipe = nf.train("classify", train, out=out, from_=MINILM, seed=seed, progress=False)
        results = pipe.predict_details(texts)
        in_scope, confidence = (
            np.array([each[key] for each in results]) for key in ("in_scope", "confidence")
        )
        shares = {
            "in_scope": roc_auc_score(is_known, in_scope),
            "confidence": roc_auc_score(is_known, confidence),
            "nearest row": roc_auc_score(is_known, nearest),
            "kept": np.mean(in_scope[is_known] >= 0.5),
            "rejected": np.mean(in_scope[~is_known] < 0.5),
        }
        found.append({name: round(100 * float(share), 1) for name, share in shares.items()})
    return found


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.set_defaults(rounds=3, only=["banking77"])
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
