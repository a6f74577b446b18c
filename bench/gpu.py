"""Everything that needs a real GPU, with one JSON report: `python -m bench.gpu`, or `make gpu`.

It needs only NumPy, Numba, the CUDA packages and PyTorch. A stage that fails is recorded, and the next runs.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench.workloads import WORKLOADS, Workload
from numbaformer.kernels import get_backend
from numbaformer.testing import KERNEL_PROPERTIES, check_kernel

# How far a precision's losses may stray from the CPU's in float32, relative to their size.
TOLERANCES = {"float32": 1e-3, "tf32": 3e-3, "bfloat16": 1e-2}
PROCESSES = min(14, os.cpu_count() or 1)  # most of the checks' time goes on compiling
LIMIT = 1800  # seconds for a stage
TESTS = "kernels", "models", "refusals", "families", "tasks", "loading"
TEST_PACKAGES = "pytest", "hypothesis", "typer"


def check_property(job: tuple[str, str]) -> str | None:
    """What is wrong with a kernel on its fixed cases, if anything."""
    name, precision = job
    try:
        check_kernel(name, get_backend("cuda", precision), len(KERNEL_PROPERTIES[name].fixed))
    except (AssertionError, nf.Error) as error:
        return f"{name} in {precision}: {error}"
    return None


def check_properties(out: Path) -> None:
    jobs = list(product(KERNEL_PROPERTIES, TOLERANCES))
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        failures = [*filter(None, pool.map(check_property, jobs))]
    out.write_text(json.dumps({"properties": len(jobs), "failures": failures}))
    if failures:
        raise SystemExit("\n".join(failures))


def compare_training(out: Path, workload: Workload = WORKLOADS["mt-tiny"], steps: int = 40) -> None:
    """A translator, dropout included, learns to copy its source on each device."""

    def losses(device: str, precision: str) -> Any:
        rng, count = np.random.default_rng(0), min(64, workload.rows)
        optimiser = nf.AdamW(lr=1e-3, schedule=nf.schedules.linear_decay(10, 2 * steps))
        trainer = nf.Trainer(workload.model(), optimiser, device=device, precision=precision)
        batches = (
            [rng.integers(2, 50, n).tolist() for n in rng.integers(3, 20, count)] for _ in range(steps)
        )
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


OWN_STAGES = {"properties": check_properties, "training": compare_training}


def stages(results: Path) -> dict[str, list[str]]:
    """Each stage's arguments to Python. Those with figures write `results`."""
    out = ["--out", str(results)]
    found = {name: ["-m", "bench.gpu", "--stage", name, *out] for name in OWN_STAGES}
    if all(map(find_spec, TEST_PACKAGES)):
        files = [f"tests/kernels/cuda/test_{name}.py" for name in TESTS]
        found["tests"] = ["-m", "pytest", "-q", "--tb=short", "--device", "cuda", *files]
        found["tests"] += [
            "tests/kernels/test_properties.py",
            *["-n", str(PROCESSES)] * bool(find_spec("xdist")),
        ]
    else:
        print(f"The tests are left out, since they need {', '.join(TEST_PACKAGES)}.")
    races = {
        "steps": ["bench.races.training", "--device", "cuda", "--scales", "1", "16"],
        "generation": ["bench.races.gpu_generation"],
    }
    return found | {
        f"{name} in {precision}": ["-m", *words, "--precision", precision, *out]
        for (name, words), precision in product(races.items(), ("bfloat16", "float32"))
    }


def run_stage(arguments: list[str], results: Path) -> dict[str, Any]:
    results.unlink(missing_ok=True)
    start = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=LIMIT
        )
        passed, output = done.returncode == 0, done.stdout
    except subprocess.TimeoutExpired as late:
        passed, output = False, (late.stdout or b"") + f"\nstopped after {LIMIT} s".encode()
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
    parser.add_argument("--stage", choices=list(OWN_STAGES), help="run just this one")
    options = parser.parse_args()
    if options.stage:
        return OWN_STAGES[options.stage](options.out)
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        for name, arguments in stages(results).items():
            stage = report[name] = run_stage(arguments, results)
            verdict = "passed" if stage["passed"] else "FAILED"
            print(
                *stage["output"][-25:], f"== {name} {verdict} in {stage['seconds']} s\n", sep="\n", flush=True
            )
            options.out.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(f"The report is in {options.out}.")
    sys.exit(not all(stage["passed"] for stage in report.values()))


if __name__ == "__main__":
    main()
