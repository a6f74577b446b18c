"""Memory and time to the first steps, on a small corpus and a large one: `python -m bench.races.corpus DATA`.

Each figure comes from a new `numbaformer train translate`, start-up and one validation included. The second
start resumes the first. Memory is sampled from /proc, so this needs Linux. File-backed pages are the
libraries and the mapped cache, which the system drops when it needs the room.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench import sides
from numbaformer.data.cache import CACHE
from numbaformer.data.lines import read_lines

STEPS = 5
KINDS = {"RssAnon:": "anonymous, MB", "RssFile:": "file-backed, MB"}


def write_corpus(source: Path, path: Path, times: int) -> None:
    """The lines, and then new ones that join the halves of two. Both languages get the same two.

    At one join in five the space is dropped, so new words keep coming, as they do in real text.
    """
    lines, generator = list(read_lines(source)), np.random.default_rng(0)
    words = [line.split() for line in lines]
    heads = [" ".join(each[: len(each) // 2]) for each in words]
    tails = [" ".join(each[len(each) // 2 :]) for each in words]
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(line + "\n" for line in lines)
        for _ in range(times - 1):
            others = generator.permutation(len(lines)).tolist()
            spaced = (generator.random(len(lines)) > 0.2).tolist()
            file.writelines(
                f"{head}{' ' * space}{tails[other]}\n"
                for head, space, other in zip(heads, spaced, others, strict=True)
            )


def measure(files: list[Path], folder: Path, steps: int, threads: int) -> dict[str, float]:
    command = [sys.executable, "-m", "numbaformer", "train", "translate", *files, "--out", folder, "--resume"]
    command += ["--steps", str(steps), "--threads", str(threads)]
    peaks, start = dict.fromkeys(KINDS.values(), 0), time.perf_counter()
    with tempfile.TemporaryFile() as errors, subprocess.Popen(command, stderr=errors) as process:
        while process.poll() is None:
            with suppress(OSError):  # a finished run deletes its cache, which one that is stopped would keep
                os.link(folder / CACHE, folder.with_suffix(".cache"))
            with suppress(OSError):
                for name, *size in map(
                    str.split, Path(f"/proc/{process.pid}/status").read_text().splitlines()
                ):
                    if name in KINDS:
                        peaks[KINDS[name]] = max(peaks[KINDS[name]], round(int(size[0]) * 1024 / 1e6))
            time.sleep(0.02)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read().decode())
    with suppress(OSError):
        folder.with_suffix(".cache").rename(folder / CACHE)
    return {"seconds": round(time.perf_counter() - start, 1), **peaks}


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds multi30k/")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, with 1.5 GB free for 100 times")
    options = parser.parse_args()
    results, multi30k = sides.saved(options), options.data / "multi30k"
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        warm_up = [multi30k / f"val.{side}.gz" for side in ("en", "de")]
        measure(warm_up, Path(scratch, "kernels"), 2, options.threads)
        for times in options.times:
            files, folder = [Path(scratch, side) for side in ("en", "de")], Path(scratch, f"run{times}")
            for file in files:
                write_corpus(multi30k / f"train.{file.name}.gz", file, times)
            results[f"{times}x"] = found = {
                "text, MB": round(sum(file.stat().st_size for file in files) / 1e6, 1),
                "first start": measure(files, folder, STEPS, options.threads),
                "second start": measure(files, folder, 2 * STEPS, options.threads),
                "cache, MB": round((folder / CACHE).stat().st_size / 1e6, 1),
            }
            print(f"{times}x: {found}", flush=True)
            sides.save(options, results)


if __name__ == "__main__":
    main()
