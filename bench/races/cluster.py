"""Times a step on two one-thread ranks beside one, and estimates 64 nodes: `python -m bench.races.cluster`.

The two jobs run in turns, on the same batches. The warm-up is discarded.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.worker import LR
from bench.workloads import WORKLOADS
from numbaformer.kernels import get_backend
from numbaformer.training.distributed.data_parallel import ParallelTrainer
from numbaformer.training.distributed.ranks import Ranks, join

# The estimate's assumptions. None is measured.
NODE_FLOPS, NODE_BYTES = 1e12, 100e9  # a second, sustained
PYTHON_SECONDS = 0.01  # a step
PASSED_BYTES = 48  # a weight, read or written by the norm, AdamW and packing, which every rank repeats
LINKS = {10: 50e-6, 100: 5e-6}  # Gbit/s, and a message's latency in seconds
LINK_SHARE = 0.8  # of the nominal rate
NODES = 2, 8, 64


class Timed(Ranks):
    """A job whose sums are timed: the wait for the slowest rank, and then the reduction."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self.seconds = np.zeros(2)

    def add(self, array: Any, number: float) -> float:
        start = time.perf_counter()
        self.ranks.gathered(None)  # a run's step has a second meeting too, for the clock and the signals
        met = time.perf_counter()
        total = self.ranks.add(array, number)
        self.seconds += met - start, time.perf_counter() - met
        return total


def serve(name: str, precision: str) -> None:
    """One rank. Rank 0 reads the requests, and answers them."""
    ranks, workload = join(), WORKLOADS[name]
    timed, parts = Timed(ranks), (workload.model(), nf.AdamW(lr=LR))
    get_backend().set_threads(1)
    options = {"label_smoothing": workload.label_smoothing, "precision": precision}
    trainer = ParallelTrainer(timed, *parts, **options) if ranks.size > 1 else nf.Trainer(*parts, **options)
    with ranks.together():
        while line := ranks.gathered(None if ranks.rank else sys.stdin.readline())[0]:
            request = json.loads(line)
            rng = np.random.default_rng(request["seed"])
            batches = [workload.batch(rng) for _ in range(request["steps"])]
            ranks.gathered(None)
            timed.seconds[:], start = 0, time.perf_counter()
            for batch in batches:
                loss = float(trainer.step(*batch))
            each = np.array(ranks.gathered([time.perf_counter() - start, *timed.seconds])) / len(batches)
            seconds = {"step": each[:, 0].max(), "waiting": each[:, 1].mean(), "reducing": each[:, 2].mean()}
            if ranks.rank == 0:
                print(json.dumps({**seconds, "loss": loss}), flush=True)


@contextmanager
def job(ranks: int, options: argparse.Namespace) -> Iterator[Callable[..., Any]]:
    command = [sys.executable, "-m", "bench.races.cluster", "--serve"]
    command += ["--workload", options.workload, "--precision", options.precision]
    if ranks > 1 and options.launcher:
        command = [*options.launcher, *command]
    elif ranks > 1:
        if not (
            mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
        ):
            raise SystemExit("there is no mpiexec: pip install mpi4py mpich")
        command = [mpiexec, "-n", str(ranks), *command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(**request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"the job of {ranks} stopped on {request}")
            return json.loads(answer)

        yield ask


def measure(options: argparse.Namespace) -> dict[str, Any]:
    with job(1, options) as alone, job(options.ranks, options) as shared:
        turns = [
            [ask(seed=turn, steps=options.steps if turn else 2) for ask in (alone, shared)]
            for turn in range(1 + options.rounds)
        ]
    one, several = zip(*turns[1:], strict=True)
    result = {"workload": options.workload, "ranks": options.ranks, "steps_a_round": options.steps}
    result["one"] = sides.summary([answer["step"] for answer in one]) | {"loss": one[-1]["loss"]}
    result["several"] = sides.summary([answer["step"] for answer in several]) | {"loss": several[-1]["loss"]}
    result |= {part: sides.summary([answer[part] for answer in several]) for part in ("waiting", "reducing")}
    if not math.isclose(*(losses := (one[-1]["loss"], several[-1]["loss"])), rel_tol=1e-3):
        raise SystemExit(f"the two jobs did not train alike: their last losses are {losses}")
    result["speed"] = round(result["one"]["ms"] / result["several"]["ms"], 2)
    return result | {"mpi4py": version("mpi4py")}


def estimated_seconds(flop: float, weights: int, nodes: int, gigabits: int) -> float:
    """A step with a rank a node. Nothing overlaps: the reduction follows the backward pass."""
    transfer = 2 * (nodes - 1) / nodes * 32 * weights / (LINK_SHARE * gigabits * 1e9)
    exchanges = 6 + 2 * math.ceil(4 * weights / 2**24)  # two meetings, and a reduction for every 16 MB
    latency = exchanges * math.log2(nodes) * LINKS[gigabits]
    return (
        flop / nodes / NODE_FLOPS + PYTHON_SECONDS + PASSED_BYTES * weights / NODE_BYTES + transfer + latency
    )


def estimate(name: str) -> Iterator[dict[str, Any]]:
    """Tokens a second over one node's, with the same batch, and with one that grows with the nodes."""
    workload = WORKLOADS[name]
    flop = workload.flops(*workload.batch(np.random.default_rng(0)))
    weights = sum(parameter.size for parameter in workload.model().parameters().values())
    for gigabits in LINKS:
        one = estimated_seconds(flop, weights, 1, gigabits)
        same = [one / estimated_seconds(flop, weights, n, gigabits) for n in NODES]
        grown = [n * one / estimated_seconds(n * flop, weights, n, gigabits) for n in NODES]
        yield {
            "workload": name,
            "gradient_mb": round(4 * weights / 1e6),
            "gigabits": gigabits,
            "nodes": NODES,
            "same_batch": [round(each, 1) for each in same],
            "grown_batch": [round(each, 1) for each in grown],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=list(WORKLOADS), default="mt-tiny")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="a round")
    parser.add_argument("--out", type=Path, help="where to write the results as JSON")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(device="cpu", threads=1, avx2=False, launcher=None)
    options = parser.parse_args()
    if options.serve:
        return serve(options.workload, options.precision)

    found = measure(options)
    several = f"{options.ranks} ranks, ms"
    sides.print_row("Workload", "1 rank, ms", several, "Speed", "Reducing, ms", "Waiting, ms", heading=True)
    times = [sides.spread(found[part]) for part in ("one", "several", "reducing", "waiting")]
    sides.print_row(options.workload, *times[:2], f"**{found['speed']:.2f}×**", *times[2:])

    print(
        f"\nAn estimate, not a measurement: nodes of {NODE_FLOPS / 1e9:,.0f} GFLOP/s, a rank each, "
        f"and links at {LINK_SHARE:.0%} of their rate. docs/clusters.md states the model.\n"
    )
    counts = " / ".join(map(str, NODES))
    headings = f"The same batch, on {counts} nodes", f"A batch a node, on {counts} nodes"
    sides.print_row("Workload", "Gradient, MB", "Link, Gbit/s", *headings, heading=True)
    rows = [row for name in ("mt-tiny", "mt-base") for row in estimate(name)]
    for row in rows:
        speeds = (" / ".join(f"{each}×" for each in row[kind]) for kind in ("same_batch", "grown_batch"))
        sides.print_row(row["workload"], row["gradient_mb"], row["gigabits"], *speeds)
    sides.save(options, {"measured": found, "estimated": rows})


if __name__ == "__main__":
    main()
