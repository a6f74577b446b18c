"""Start-up time, and memory over a long run and over long sequences: `python -m bench.races.footprint`.

Each figure comes from a new process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides, single_ops
from bench.races.serving import SMOLLM
from bench.worker import peak_resident
from bench.workloads import WORKLOADS

MT_TINY = WORKLOADS["mt-tiny"]


def first_step() -> float:
    trainer = nf.Trainer(MT_TINY.model(), nf.AdamW(), label_smoothing=MT_TINY.label_smoothing)
    float(trainer.step(*MT_TINY.batch(np.random.default_rng(0))))
    return time.time()


def long_run() -> dict[int, int]:
    """Peak MB as mt-tiny trains on batches of 20 to 100 pairs, each with its own range of lengths."""
    rng, sizes = np.random.default_rng(0), {}
    trainer = nf.Trainer(MT_TINY.model(), nf.AdamW(), label_smoothing=MT_TINY.label_smoothing)
    for step in range(1, 1001):
        lengths = rng.integers(2, rng.integers(10, 41), (2, rng.integers(20, 101)))
        trainer.step(*([rng.integers(10_000, size=n) for n in side] for side in lengths))
        if step in (100, 250, 500, 750, 1000):
            sizes[step] = round(peak_resident() / 1e6)
    return sizes


def attention(length: int) -> dict[str, int]:
    """The MB of the process after each pass of causal attention over one sequence, with 8 heads of 64."""
    single_ops.ours(single_ops.Case("attention", 1, 16, 512, 8, True), "float32")()()  # loads the kernels
    forward = single_ops.ours(single_ops.Case("attention", 1, length, 512, 8, True), "float32")
    backward, after_forward = forward(), peak_resident()
    backward()
    return {"forward": round(after_forward / 1e6), "backward": round(peak_resident() / 1e6)}


def in_new_process(call: str, **settings: str) -> Any:
    code = f"import json, bench.races.footprint as f; print(json.dumps(f.{call}))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def memory(cache: str) -> dict[str, Any]:
    found = {"MB by step": in_new_process("long_run()", NUMBA_CACHE_DIR=cache)}
    for length in (1024, 2048, 4096, 8192, 16384):
        found[f"attention over {length}, MB"] = in_new_process(f"attention({length})", NUMBA_CACHE_DIR=cache)
    return found


def first_commands() -> dict[str, list[float]]:
    """The seconds of whole commands, with the kernel cache empty and then warm."""
    with tempfile.TemporaryDirectory() as folder:
        prompt, found = Path(folder, "prompt.txt"), {}
        prompt.write_text("Why is the sky blue?\n")
        predict = "predict", SMOLLM, prompt, "--chat", "--precision", "int8", "--max-new-tokens", 20
        for words in (predict, ("demo",)):
            cache = os.path.join(folder, words[0])
            runs = [sides.measured("numbaformer", *words, NUMBA_CACHE_DIR=cache) for _ in range(2)]
            found[words[0]] = [run["seconds"] for run in runs]
    return found


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--start-only", action="store_true", help="leave out the memory")
    options, results = parser.parse_args(), {"first commands, s": first_commands()}
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first step, empty cache, s", "first step, warm cache, s"):
            start = time.time()
            results[name] = round(in_new_process("first_step()", NUMBA_CACHE_DIR=cache) - start, 2)
        if not options.start_only:
            results |= memory(cache)
    for name, value in results.items():
        print(f"{name}: {value}")
    sides.save(options, results)


if __name__ == "__main__":
    main()
