"""What the benchmarks share: their options, a process for each side, and the record of the machine."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numbaformer.kernels import get_backend

# With these, glibc keeps freed memory, which makes PyTorch faster and larger. Its size is taken without.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--precision", default="float32")
    found.add_argument("--threads", type=int, default=os.cpu_count())
    found.add_argument("--rounds", type=int, default=5)
    found.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    found.add_argument("--out", type=Path, help="where to write the results as JSON")
    found.set_defaults(device="cpu", compile=False)
    return found


def data_parser(description: str | None) -> argparse.ArgumentParser:
    """For a benchmark that trains on the real data sets."""
    found = parser(description)
    found.add_argument("data", type=Path, help="the folder that holds the data sets")
    found.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the models")
    return found


@contextmanager
def worker(
    library: str,
    precision: str,
    options: argparse.Namespace,
    timed: bool = True,
    checkout: Path | None = None,
) -> Iterator[Any]:
    """A function that puts a request to `bench.worker`, and returns its answer."""
    command = [sys.executable, "-m", "bench.worker", library, options.device, precision, str(options.threads)]
    environment = os.environ | (KEEP_MEMORY if timed and library == "pytorch" else {})
    environment |= AVX2 if options.avx2 else {}
    environment |= {"COMPILE_PEER": "1"} if options.compile else {}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, cwd=checkout
    ) as process:

        def ask(**request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"the {library} side stopped on {request}")
            return json.loads(answer)

        yield ask


def measured(*words: object, **environment: str) -> dict[str, float]:
    """A small process starts it, since a child's peak counts its parent's."""
    start, command = (
        time.perf_counter(),
        [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", *map(str, words)],
    )
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "mb": round(int(done.stdout.split()[-1]) * 1024 / 1e6),
    }


def machine(options: argparse.Namespace) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    packages, found = ["numpy", "numba", "torch"], {}
    if options.device == "cuda":
        found["gpu"] = get_backend("cuda").driver.name
        packages.append("numba-cuda")
    from llvmlite.binding import get_host_cpu_name

    found["cpu"] = f"{names[0] if names else platform.processor()} ({get_host_cpu_name()})"
    found |= {name: getattr(options, name) for name in ("threads", "precision", "avx2")}
    found |= {"torch.compile": True} if options.compile else {}
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        found["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return found | {"python": platform.python_version()} | {name: version(name) for name in packages}


def saved(options: argparse.Namespace) -> dict[str, Any]:
    """The results that `--out` already holds."""
    return json.loads(options.out.read_text())["results"] if options.out and options.out.exists() else {}


def save(options: argparse.Namespace, results: Any) -> None:
    if options.out:
        options.out.write_text(json.dumps({"machine": machine(options), "results": results}, indent=1) + "\n")


def run_each(options: argparse.Namespace, measure: Callable[[str, Any], Any]) -> None:
    """Measure the jobs that `--only` names, and save after each."""
    options.runs.mkdir(parents=True, exist_ok=True)
    results = saved(options)
    for name in options.only:
        results[name] = measure(name, options)
        print(name, results[name], flush=True)
        save(options, results)


def summary(seconds: list[float]) -> dict[str, Any]:
    times = [float(f"{1000 * each:.4g}") for each in seconds]
    return {"ms": statistics.median(times), "rounds_ms": times}


def spread(side: dict[str, Any], digits: int = 1) -> str:
    times = side["ms"], min(side["rounds_ms"]), max(side["rounds_ms"])
    return "{} ({}–{})".format(*(f"{each:,.{digits}f}" for each in times))


def print_row(*cells: object, heading: bool = False) -> None:
    """A row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if heading:
        print_row(*["---"] * len(cells))
