"""Times single ops beside PyTorch in float32, forward and backward: `python -m bench.races.kernels`."""

import math
from contextlib import ExitStack

from bench import sides
from bench.single_ops import CASES

LIBRARIES, PASSES = ("numbaformer", "pytorch"), ("forward", "backward")
ROUND_SECONDS = 0.3


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--only", default="", help="time the cases whose names hold this")
    options, results = parser.parse_args(), []
    sides.print_row("Op", "Forward, ms", "Speed", "Backward, ms", "Speed", heading=True)
    with ExitStack() as stack:
        precisions = zip(LIBRARIES, (options.precision, "float32"), strict=True)
        workers = {side[0]: stack.enter_context(sides.worker(*side, options)) for side in precisions}
        for name in (name for name in CASES if options.only in name):
            for _ in range(2):  # the first compiles
                slowest = max(sum(ask(op=name, steps=1).values()) for ask in workers.values())
            steps = math.ceil(ROUND_SECONDS / slowest)
            rounds = [
                {library: ask(op=name, steps=steps) for library, ask in workers.items()}
                for _ in range(options.rounds)
            ]
            result, cells = {"op": name}, []
            for part in PASSES:
                ours, theirs = (sides.summary([each[side][part] for each in rounds]) for side in LIBRARIES)
                result[part] = {"numbaformer": ours, "pytorch": theirs}
                cells += [sides.spread(ours, 2), f"{theirs['ms'] / ours['ms']:.2f}×"]
            results.append(result)
            sides.print_row(name, *cells)
    sides.save(options, results)


if __name__ == "__main__":
    main()
