"""Classifiers of 5, 10 and 50 rows a label, beside logistic regression: `python -m bench.races.samples DATA`.

Each has no option but `--from`, and the regression reads the same model's frozen embeddings. `--rounds`
counts the seeded samples of 5 and of 10. Results are added to those in `--out`.
"""

import logging
import shutil
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.labelled import NLTK, base_for, rows_of, sample, written

SETS = "sst2", "sick", "hotels", "banking77", *NLTK


def embedded(encoder: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
    """Features and labels. A pair's features are Sentence-BERT's: u, v, |u - v| and u · v."""
    *columns, labels = zip(*rows, strict=True)
    u, *others = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in map(encoder.embed, columns))
    return np.hstack([u, *(part for v in others for part in (v, abs(u - v), u * v))]), list(labels)


def samples(name: str, options: Any) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    (train, test), base = rows_of(name, options.data), base_for(name)
    encoder, found = nf.load(base), {}
    test_file, frozen_test = written(test, options.runs / "test.jsonl"), embedded(encoder, test)
    for count in (5, 10, 50):
        for seed in range(1 if name == "banking77" or count == 50 else options.rounds):
            shutil.rmtree(out := options.runs / "sample", ignore_errors=True)
            rows = sample(train, count, seed)
            pipe = nf.train(
                "classify", written(rows, options.runs / "train.jsonl"), out=out, from_=base, progress=False
            )
            scores = pipe.evaluate(test_file)
            regression = LogisticRegression(C=100, max_iter=2000).fit(*embedded(encoder, rows))
            result = {
                "frozen": 100 * float(regression.score(*frozen_test)),
                **{k: scores[k] for k in ("accuracy", "ece")},
            }
            found[f"{count} a label, seed {seed}"] = result = {k: round(v, 1) for k, v in result.items()}
            print(name, count, seed, result, flush=True)
    return found


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    parser.set_defaults(rounds=3)
    options = parser.parse_args()
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    sides.run_each(options, samples)


if __name__ == "__main__":
    main()
