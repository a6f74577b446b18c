"""Times `train` commands with their defaults: `python -m bench.races.commands DATA --released CHECKOUT`.

A time is a process's, from its start to a saved model, and memory is its peak. Fill the kernel caches first.
"""

import shutil
import tomllib
from pathlib import Path
from typing import Any

from bench import sides
from bench.races.precisions import JOBS


def measure(name: str, options: Any) -> dict[str, Any]:
    metric, make = JOBS[name]
    job, found = make(options), {}
    checkouts = {"numbaformer": Path(__file__).parents[2], "released": options.released}
    for side, checkout in checkouts.items():
        if checkout is None:
            continue
        out = options.runs / f"{name}-{side}"
        shutil.rmtree(out, ignore_errors=True)
        # The working folder would come before PYTHONPATH.
        environment = {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"} | (
            sides.AVX2 if options.avx2 else {}
        )
        words = "train", *job.words, "--threads", options.threads, "--out", out
        found[side] = sides.measured("numbaformer", *words, **environment)
        found[side]["precision"] = tomllib.loads((out / "run.toml").read_text("utf-8"))["precision"]
        found[side]["score"] = round(job.score(out)[metric], 3)
    return found


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=list(JOBS), default=["banking77-10", "hotels-100", "t5", "lora"]
    )
    parser.add_argument("--released", type=Path, help="a checkout that runs the same commands")
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
