"""dinov2-small on photos of flowers, from their files: `python -m bench.races.pictures DATA`.

`embed` races transformers and ONNX Runtime, each side in a process of its own, in turns. `train` and
`train-peer` time a command from its start to a saved model. Results are added to those in `--out`.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides

MODEL = "facebook/dinov2-small"
_PHOTOS = 28
_SIDES = [("ours", "float32"), ("ours", "int8"), ("transformers", "float32")]
_SIDES += [("ONNX Runtime", "float32"), ("ONNX Runtime", "int8")]


@cache
def opened(library: str, precision: str, folder: Path, threads: int) -> Callable[[list[Path]], Any]:
    if library == "ours":
        return nf.load(MODEL, precision=precision, threads=threads).embed
    from bench.peers import pictures as peers

    if library == "transformers":
        return peers.open_transformers(threads)
    return peers.open_onnx_runtime(folder / f"{precision}.onnx", threads)


def timed(side: tuple[Any, ...], paths: list[Path]) -> tuple[float, Any]:
    embed, start = opened(*side), time.perf_counter()
    vectors = embed(paths)
    return time.perf_counter() - start, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed(options: Any) -> dict[str, Any]:
    folder = options.runs / "dinov2-onnx"
    if not (folder / "int8.onnx").exists():
        from bench.peers.pictures import convert

        folder.mkdir(exist_ok=True)
        convert(folder)
    paths = sorted(options.data.glob("flowers/valid/*/*"))[::3][:_PHOTOS]
    os.environ |= sides.KEEP_MEMORY
    context, rounds = multiprocessing.get_context("spawn"), {side: [] for side in _SIDES}
    with ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in _SIDES}
        for number in range(1 + options.rounds):
            for side, pool in pools.items():
                time.sleep(0.1)  # until the last side's threads stop spinning
                given = paths if number else paths[:8]
                rounds[side].append(pool.submit(timed, (*side, folder, options.threads), given).result())

    exact, results = rounds["transformers", "float32"][-1][1], {}
    for side, (_, *kept) in rounds.items():
        cosine = round(float((kept[-1][1] * exact).sum(1).mean()), 4)
        each = sides.summary([seconds / len(paths) for seconds, _ in kept])
        results[" ".join(side)] = each | {"cosine": cosine}
    return results | {"versions": {name: version(name) for name in ("transformers", "onnxruntime", "pillow")}}


def train(options: Any) -> dict[str, Any]:
    out, runs = options.runs / "flowers", []
    for seed in range(options.rounds):
        shutil.rmtree(out, ignore_errors=True)
        words = "train", "classify", options.data / "flowers/train", "--from", MODEL, "--out", out
        cost = sides.measured("numbaformer", *words, "--threads", options.threads, "--seed", seed)
        runs.append(cost | {"accuracy": nf.load(out).evaluate(options.data / "flowers/valid")["accuracy"]})
    return {name: [run[name] for run in runs] for name in runs[0]}


def train_peer(options: Any) -> dict[str, Any]:
    folders = options.data / "flowers/train", options.data / "flowers/valid", options.runs / "flowers-peer"
    words, start = [sys.executable, "-m", "bench.peers.pictures", *folders, str(options.threads)], time.time()
    done = subprocess.run(words, stdout=subprocess.PIPE, check=True, env=os.environ | sides.KEEP_MEMORY)
    found = json.loads(done.stdout.splitlines()[-1])
    return {"seconds": [round(found["saved_at"] - start, 1)], "accuracy": [found["accuracy"]]}


def main() -> None:
    races = {"embed": embed, "train": train, "train-peer": train_peer}
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    sides.run_each(parser.parse_args(), lambda name, options: races[name](options))


if __name__ == "__main__":
    main()
