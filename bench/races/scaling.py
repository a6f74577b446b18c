"""Times a training step beside PyTorch on more and more threads: `python -m bench.races.scaling`."""

import math
from contextlib import ExitStack
from typing import Any

from bench import sides
from bench.workloads import WORKLOADS

LIBRARIES = "numbaformer", "pytorch"
ROUND_SECONDS = 0.2


def measure(workers: dict[str, Any], name: str, counts: list[int], rounds: int) -> dict[int, Any]:
    job, found = {"workload": name, "scale": 1}, {}
    for ask in workers.values():
        ask(threads=counts[-1])
        ask(**job, seed=0, steps=2)
    seconds = {library: ask(**job, seed=1, steps=1)["seconds"] for library, ask in workers.items()}
    for count in reversed(counts):
        steps, times = math.ceil(ROUND_SECONDS / max(seconds.values())), {library: [] for library in workers}
        for turn in range(rounds):
            for library, ask in workers.items():
                ask(threads=count)
                seconds[library] = ask(**job, seed=2 + turn, steps=steps)["seconds"]
                times[library].append(seconds[library])
        found[count] = {library: sides.summary(each) for library, each in times.items()}
    return found


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--counts", nargs="+", type=int, help="of threads; by default, doubling from 1")
    parser.set_defaults(rounds=3)
    options, results = parser.parse_args(), {}
    counts = sorted(options.counts or [1 << power for power in range(options.threads.bit_length())])
    sides.print_row("Ours / PyTorch's, ms", *(f"{count} threads" for count in counts), heading=True)
    with ExitStack() as stack:
        workers = {
            library: stack.enter_context(sides.worker(library, options.precision, options))
            for library in LIBRARIES
        }
        for name in WORKLOADS:
            results[name] = found = measure(workers, name, counts, options.rounds)
            times = ([found[count][library]["ms"] for library in LIBRARIES] for count in counts)
            sides.print_row(name, *(f"{a:,.0f} / {b:,.0f} = **{b / a:.2f}×**" for a, b in times))
            sides.save(options, results)


if __name__ == "__main__":
    main()
