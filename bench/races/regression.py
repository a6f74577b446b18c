"""Times training beside another checkout of numbaformer: `python -m bench.races.regression CHECKOUT`.

Each side runs in a process of its own, in turns, on the same batches. A ratio is the median of the rounds'.
"""

import math
import statistics
from pathlib import Path

from bench import sides
from bench.workloads import WORKLOADS

ROUND_SECONDS = 1.0


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options, results = parser.parse_args(), []
    sides.print_row("Workload", "The other, ms", "This, ms", "Speed", "Memory, MB", heading=True)
    for name in options.workloads:
        with (
            sides.worker("numbaformer", options.precision, options, checkout=options.checkout) as other,
            sides.worker("numbaformer", options.precision, options) as this,
        ):
            job = {"workload": name, "scale": 1}
            for ask in (other, this):
                ask(**job, seed=0, steps=1)
            steps = math.ceil(ROUND_SECONDS / this(**job, seed=1, steps=1)["seconds"])
            other(**job, seed=1, steps=1)
            rounds = [
                [ask(**job, seed=2 + i, steps=steps) for ask in (other, this)] for i in range(options.rounds)
            ]
        before, after = (
            sides.summary([each["seconds"] for each in side]) for side in zip(*rounds, strict=True)
        )
        speed = statistics.median(old["seconds"] / new["seconds"] for old, new in rounds)
        sizes = [round(each["bytes"] / 1e6) for each in rounds[-1]]
        results.append(
            {"workload": name, "other": before, "this": after, "speed": round(speed, 3), "mb": sizes}
        )
        sides.print_row(
            name, sides.spread(before), sides.spread(after), f"{speed:.2f}×", "{1:,} / {0:,}".format(*sizes)
        )
        sides.save(options, results)


if __name__ == "__main__":
    main()
