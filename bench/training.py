"""Times a training step beside PyTorch: `python -m bench.training`.

Each side runs in a process of its own, in turns, on the same batches. The warm-up is discarded.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import WORKLOADS
from numbaformer.kernels import get_backend

SIDES = ("numbaformer", "pytorch")
# With these, glibc keeps freed memory, which makes PyTorch faster and larger. Its size is taken without.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
WARM_UP_STEPS = {"cpu": 2, "cuda": 40}  # on a GPU, PyTorch plans anew for each padded length that it meets
ROUND_SECONDS = {"cpu": 1.5, "cuda": 0.3}


@contextmanager
def worker(side: str, options: argparse.Namespace, timed: bool = True) -> Iterator[Any]:
    command = [
        sys.executable,
        "-m",
        "bench.worker",
        side,
        options.device,
        options.precision,
        str(options.threads),
    ]
    environment = os.environ | (KEEP_MEMORY if timed and side == "pytorch" else {})
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def ask(**request: Any) -> Any:
            assert process.stdin is not None
            assert process.stdout is not None
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"the {side} side stopped on {request}")
            return json.loads(answer)

        yield ask


def measure(workers: dict[str, Any], name: str, scale: int, options: argparse.Namespace) -> dict[str, Any]:
    job, device = {"workload": name, "scale": scale}, options.device
    for ask in workers.values():
        ask(**job, seed=0, steps=max(2, WARM_UP_STEPS[device] // math.isqrt(scale)))
    slowest = max(ask(**job, seed=1, steps=1)["seconds"] for ask in workers.values())
    steps = math.ceil(ROUND_SECONDS[device] / slowest)
    rounds = [
        {side: workers[side](**job, seed=2 + i, steps=steps) for side in SIDES} for i in range(options.rounds)
    ]
    gflop = WORKLOADS[name].flops(*WORKLOADS[name].batch(np.random.default_rng(0), scale)) / 1e9
    result: dict[str, Any] = {**job, "gflop": round(gflop, 1), "steps_a_round": steps}
    for side in SIDES:
        last, times = rounds[-1][side], [round(1000 * each[side]["seconds"], 3) for each in rounds]
        if not math.isfinite(last["loss"]):
            raise SystemExit(f"the {side} side's loss on {name} is {last['loss']}")
        size = last["bytes"]
        if device == "cpu":
            with worker(side, options, timed=False) as ask:
                size = ask(**job, seed=0, steps=3)["bytes"]
        result[side] = {
            "ms": statistics.median(times),
            "rounds_ms": times,
            "mb": round(size / 1e6),
            "loss": last["loss"],
        }
    return result


def row(result: dict[str, Any]) -> str:
    ours, theirs = (result[side] for side in SIDES)
    times = (
        f"{s['ms']:,.1f} ({min(s['rounds_ms']):,.1f}–{max(s['rounds_ms']):,.1f})" for s in (ours, theirs)
    )
    name = result["workload"] + (f" ×{result['scale']}" if result["scale"] > 1 else "")
    speed, rate = f"**{theirs['ms'] / ours['ms']:.2f}×**", f"{1000 * result['gflop'] / ours['ms']:,.0f}"
    return (
        f"| {' | '.join([name, *times, speed, rate, format(ours['mb'], ','), format(theirs['mb'], ',')])} |"
    )


def machine(options: argparse.Namespace) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor()
    )
    found = {
        "cpu": cpu,
        "threads": options.threads,
        "precision": options.precision,
        "python": platform.python_version(),
    }
    packages = ["numpy", "numba", "torch"]
    if options.device == "cuda":
        backend: Any = get_backend("cuda")
        found["gpu"] = backend.driver.name
        packages.append("numba-cuda")
    return found | {package: version(package) for package in packages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument(
        "--scales", nargs="+", type=int, default=[1], help="multiples of each workload's batch"
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="where to write the results as JSON")
    options = parser.parse_args()
    report: dict[str, Any] = {"machine": machine(options), "results": []}
    print("| Workload | numbaformer, ms | PyTorch, ms | Speed | GFLOP/s | numbaformer, MB | PyTorch, MB |")
    print("| --- " * 7 + "|")
    with ExitStack() as stack:
        workers = {side: stack.enter_context(worker(side, options)) for side in SIDES}
        for scale in options.scales:
            for name in options.workloads:
                report["results"].append(measure(workers, name, scale, options))
                print(row(report["results"][-1]), flush=True)
                if options.out:
                    options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
