"""Everything that needs a real GPU, with one JSON report: `python -m bench.gpu`, or `make gpu`.

A stage that fails is recorded, and the next one runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench.workloads import WORKLOADS

# How far a precision's losses may stray from the CPU's in float32, relative to their size.
TOLERANCES = {"float32": 1e-3, "tf32": 3e-3, "bfloat16": 1e-2}


def compare_training(out: Path, steps: int = 40) -> None:
    """mt-tiny, dropout included, learns to copy its source on each device."""

    def losses(device: str, precision: str) -> Any:
        rng = np.random.default_rng(0)
        optimiser = nf.AdamW(lr=1e-3, schedule=nf.schedules.linear_decay(10, 2 * steps))
        trainer = nf.Trainer(WORKLOADS["mt-tiny"].model(), optimiser, device=device, precision=precision)
        batches = ([rng.integers(2, 50, n).tolist() for n in rng.integers(3, 20, 64)] for _ in range(steps))
        return np.array([float(trainer.step(rows, [[0, *row, 1] for row in rows])) for rows in batches])

    cpu = losses("cpu", "float32")
    differences = {
        precision: float(abs(losses("cuda", precision) / cpu - 1).max()) for precision in TOLERANCES
    }
    results = {
        "steps": steps,
        "first_loss": cpu[0],
        "last_loss": cpu[-1],
        "largest_relative_difference": differences,
    }
    out.write_text(json.dumps(results))
    if not all(differences[precision] <= bound for precision, bound in TOLERANCES.items()):
        raise SystemExit(f"the losses differ from the CPU's by {differences}")


def stages(results: Path) -> dict[str, tuple[list[str], int]]:
    """Each stage's arguments to Python, and its limit in seconds. Those with figures write `results`."""
    cores = os.cpu_count() or 1
    parallel = ["-n", str(min(12, cores))] if find_spec("xdist") else []
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--device",
        "cuda",
        *parallel,
        "tests/kernels/test_properties.py",
    ]
    gpu_tests = [f"tests/kernels/cuda/test_{name}.py" for name in ("kernels", "models", "refusals")]
    benchmark = ["-m", "bench.training", "--device", "cuda", "--precision", "bfloat16", "--scales", "1", "16"]
    return {
        "tests": ([*tests, *gpu_tests], 200),
        "check": (["-m", "numbaformer", "check", "--device", "cuda"], 60),
        "training": (["-m", "bench.gpu", "--only-training", "--out", str(results)], 60),
        "benchmark": ([*benchmark, "--out", str(results)], 150),
    }


def run_stage(arguments: list[str], limit: int, results: Path) -> dict[str, Any]:
    results.unlink(missing_ok=True)
    start = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=limit
        )
        passed, output = done.returncode == 0, done.stdout
    except subprocess.TimeoutExpired as late:
        passed, output = False, (late.stdout or b"") + f"\nstopped after {limit} s".encode()
    report = {"passed": passed, "seconds": round(time.perf_counter() - start, 1)}
    figures = json.loads(results.read_text()) if results.exists() else {}
    return {
        **report,
        **figures,
        "output": output.decode(errors="replace").splitlines()[-25 if passed else -300 :],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--only-training", action="store_true", help="just the comparison with the CPU")
    options = parser.parse_args()
    if options.only_training:
        return compare_training(options.out)
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        for name, (arguments, limit) in stages(results).items():
            stage = report[name] = run_stage(arguments, limit, results)
            verdict = "passed" if stage["passed"] else "FAILED"
            print(
                *stage["output"][-25:], f"== {name} {verdict} in {stage['seconds']} s\n", sep="\n", flush=True
            )
            options.out.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(f"The report is in {options.out}.")
    sys.exit(not all(stage["passed"] for stage in report.values()))


if __name__ == "__main__":
    main()
