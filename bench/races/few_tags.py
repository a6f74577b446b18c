"""A tagger of 300 Weibo messages, from a multilingual model: `python -m bench.races.few_tags DATA`.

Each run has no option but `--from`, and `--rounds` counts the seeded samples. Beside it stands the probe with
which it starts, on the frozen encoder. Results are added to those in `--out`.
"""

import gzip
import logging
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.labelled import MULTILINGUAL

MODELS = {"minilm": MULTILINGUAL, "mbert": "google-bert/bert-base-multilingual-cased"}


def messages(path: Path) -> list[tuple[list[str], list[str]]]:
    """Each message's characters and their tags. The file puts a number after each character."""
    blocks = gzip.decompress(path.read_bytes()).decode().strip().split("\n\n")
    rows = ([line.split("\t") for line in block.split("\n")] for block in blocks)
    return [([word[0] for word, _ in own], [tag for _, tag in own]) for own in rows]


def measure(name: str, options: Any) -> list[dict[str, float]]:
    train, test = (
        messages(options.data / f"weibo_ner/weiboNER_2nd_conll.{part}.gz") for part in ("train", "dev")
    )
    found = []
    for seed in range(options.rounds):
        rows, result = [train[i] for i in np.random.default_rng(seed).permutation(len(train))[:300]], {}
        for side, budget in (("probe", {"steps": 1, "lr": 1e-12}), ("f1", {})):
            shutil.rmtree(out := options.runs / "few-tags", ignore_errors=True)
            start = time.perf_counter()
            pipe = nf.train("tag", rows, out=out, from_=MODELS[name], seed=seed, progress=False, **budget)
            result["seconds"] = round(time.perf_counter() - start)
            result[side] = round(pipe.evaluate(test)["f1"], 1)
        print(name, seed, result, flush=True)
        found.append(result)
    return found


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.set_defaults(rounds=3)
    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
