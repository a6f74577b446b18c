"""Classifiers of 5, 10 and 50 rows a label, beside logistic regression: `python -m bench.samples DATA`.

Each has no option but `--from`, and the regression reads the same model's frozen embeddings. `--rounds`
counts the seeded samples of 5 and of 10. Results are added to those in `--out`.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.labelled import NLTK, base_for, rows_of, sample, written

SETS = "sst2", "sick", "hotels", "banking77", *NLTK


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
    (train, test), base = rows_of(name, options.data), base_for(name)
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


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the models")
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    parser.set_defaults(rounds=3)
    options = parser.parse_args()
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    options.runs.mkdir(parents=True, exist_ok=True)
    results = sides.saved(options)
    for name in options.only:
        results[name] = samples(name, options)
        sides.save(options, results)


if __name__ == "__main__":
    main()
