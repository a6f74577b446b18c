"""Times a training step beside PyTorch: `python -m bench.races.training`.

Each side runs in a process of its own, in turns, on the same batches. The warm-up is discarded.
"""

import argparse
import math
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench import sides
from bench.workloads import WORKLOADS

WARM_UP_STEPS = {"cpu": 2, "cuda": 40}  # on a GPU, PyTorch plans anew for each padded length that it meets
ROUND_SECONDS = {"cpu": 1.5, "cuda": 0.3}

RELEASED = "released", "float32"  # the checkout that `--released` names

Side = tuple[str, str]  # a library and a precision


def contestants(options: argparse.Namespace) -> list[Side]:
    """Ours comes first. On a CPU, PyTorch has float32 too: it has no int8, and bfloat16 may slow it."""
    ours = [options.precision, *options.beside]
    theirs = ({*ours, "float32"} - {"int8"}) if options.device == "cpu" else {options.precision}
    found = [("numbaformer", each) for each in ours] + [("pytorch", each) for each in sorted(theirs)]
    return [*found, RELEASED] if options.released else found


def start(side: Side, options: argparse.Namespace, timed: bool = True) -> Any:
    if side == RELEASED:
        return sides.worker("numbaformer", "float32", options, timed, options.released)
    return sides.worker(*side, options, timed)


def measure(workers: dict[Side, Any], name: str, scale: int, options: argparse.Namespace) -> dict[str, Any]:
    job, on_cpu, ours = {"workload": name, "scale": scale}, options.device == "cpu", next(iter(workers))
    for ask in workers.values():
        ask(**job, seed=0, steps=max(2, WARM_UP_STEPS[options.device] // math.isqrt(scale)))
    slowest = max(ask(**job, seed=1, steps=1)["seconds"] for ask in workers.values())
    steps = math.ceil(ROUND_SECONDS[options.device] / slowest)
    rounds, peaks = {side: [] for side in workers}, []
    for turn in range(options.rounds):
        if on_cpu:
            peaks.append(workers[ours](peak=True))
        for side, ask in workers.items():
            rounds[side].append(ask(**job, seed=2 + turn, steps=steps))

    found = {}
    for (library, precision), answers in rounds.items():
        if not math.isfinite(loss := answers[-1]["loss"]):
            raise SystemExit(f"the {library} side's loss on {name} is {loss}")
        times = sides.summary([answer["seconds"] for answer in answers])
        found[library, precision] = {**times, "precision": precision, "loss": loss}

    gflop = WORKLOADS[name].flops(*WORKLOADS[name].batch(np.random.default_rng(0), scale)) / 1e9
    result: dict[str, Any] = {**job, "gflop": round(gflop, 1), "steps_a_round": steps}
    if peaks:
        result["peak_gflops"] = round(statistics.median(peaks) / 1e9)
    peer = min((side for side in found if side[0] == "pytorch"), key=lambda side: found[side]["ms"])
    for side in (ours, peer, *[RELEASED] * (RELEASED in found)):
        size = rounds[side][-1]["bytes"]
        if on_cpu:
            with start(side, options, timed=False) as ask:
                size = ask(**job, seed=0, steps=3)["bytes"]
        result[side[0]] = found.pop(side) | {"mb": round(size / 1e6)}
    return result | {" ".join(side): others for side, others in found.items()}


def print_result(result: dict[str, Any]) -> None:
    ours, theirs = result["numbaformer"], result["pytorch"]
    rate = 1000 * result["gflop"] / ours["ms"]
    share = f" ({rate / peak:.0%} of {peak})" if (peak := result.get("peak_gflops")) else ""
    sides.print_row(
        result["workload"] + (f" ×{result['scale']}" if result["scale"] > 1 else ""),
        sides.spread(ours),
        sides.spread(theirs)
        + (f" in {theirs['precision']}" if theirs["precision"] != ours["precision"] else ""),
        f"**{theirs['ms'] / ours['ms']:.2f}×**",
        f"{rate:,.0f}{share}",
        f"{ours['mb']:,} / {theirs['mb']:,} = {ours['mb'] / theirs['mb']:.2f}",
    )
    for name in sorted(result.keys() - {"numbaformer", "pytorch"}):
        if isinstance(other := result[name], dict):
            sides.print_row(
                "", f"{name}: {sides.spread(other)}", "", f"{other['ms'] / ours['ms']:.2f}×", "", ""
            )


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--scales", nargs="+", type=int, default=[1], help="multiples of each batch")
    parser.add_argument("--compile", action="store_true", help="give PyTorch's side torch.compile")
    parser.add_argument("--beside", nargs="+", default=[], help="further precisions of ours")
    parser.add_argument("--released", type=Path, help="a checkout whose float32 steps join the race")
    options, results = parser.parse_args(), []
    sides.print_row(
        "Workload", "numbaformer, ms", "PyTorch, ms", "Speed", "GFLOP/s", "Memory, MB", heading=True
    )
    with ExitStack() as stack:
        workers = {side: stack.enter_context(start(side, options)) for side in contestants(options)}
        for scale in options.scales:
            for name in options.workloads:
                results.append(measure(workers, name, scale, options))
                print_result(results[-1])
                sides.save(options, results)


if __name__ == "__main__":
    main()
