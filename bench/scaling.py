"""How finely each op's work is split for more cores than this machine has: `python -m bench.scaling`.

The kernels cut their tasks for 16 and for 64 threads, and this machine's threads run them. A cell gives the
tasks in a typical launch for each count, and the share of the op's time here that is serial. The last rows
bound the speed-up over one core by the serial time and by idle turns; they ignore memory's bandwidth.
"""

import math
from collections import defaultdict

import numpy as np

import numbaformer as nf
from bench import sides
from bench.workloads import WORKLOADS, Workload
from numbaformer.kernels.cpu.runtime.launch import THREADS

CORES = 16, 64
SECONDS = 3


def profile(workload: Workload, cores: int, precision: str) -> nf.Profile:
    rng, threads, found = np.random.default_rng(0), THREADS.size, nf.Profile(precision=precision)
    trainer = nf.Trainer(
        workload.model(), nf.AdamW(), label_smoothing=workload.label_smoothing, precision=precision
    )
    THREADS.shared.size = cores
    trainer.step(*workload.batch(rng))
    while sum(op.seconds for op in found.ops.values()) < SECONDS:
        batch = workload.batch(rng)
        with found:
            trainer.step(*batch)
    THREADS.shared.size = threads
    return found


def best_speed_up(found: nf.Profile, cores: int) -> float:
    python = sum(op.seconds - op.kernel_seconds for op in found.ops.values())
    launches = [launch for op in found.ops.values() for launch in op.launches]
    each = [(tasks, seconds / math.ceil(tasks / THREADS.size)) for tasks, seconds in launches]  # of one task
    alone = sum(tasks * seconds for tasks, seconds in each)
    return (python + alone) / (python + sum(math.ceil(tasks / cores) * seconds for tasks, seconds in each))


def main() -> None:
    options, cells, limits = sides.parser(__doc__).parse_args(), defaultdict(dict), defaultdict(dict)
    THREADS.resize(options.threads)
    for name, workload in WORKLOADS.items():
        profiles = {cores: profile(workload, cores, options.precision) for cores in CORES}
        for key, op in profiles[CORES[-1]].ops.items():
            if op.launches:
                tasks = [profiles[cores].ops[key].tasks for cores in CORES]
                cells[" ".join(key)][name] = {
                    "tasks": tasks,
                    "serial": round(op.serial_seconds / op.seconds, 3),
                }
        for cores in CORES:
            limits[cores][name] = round(best_speed_up(profiles[cores], cores), 1)
    sides.print_row("Op", *WORKLOADS, heading=True)
    for op, row in sorted(cells.items()):
        texts = {
            name: "{:,} / {:,}; {:.0%}".format(*cell["tasks"], cell["serial"]) for name, cell in row.items()
        }
        sides.print_row(op, *(texts.get(name, "") for name in WORKLOADS))
    for cores, row in limits.items():
        sides.print_row(f"most speed-up on {cores} cores", *(f"{limit}×" for limit in row.values()))
    sides.save(options, {"cores": CORES, "ops": cells, "most_speed_up": limits})


if __name__ == "__main__":
    main()
