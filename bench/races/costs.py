"""What awkward input costs: the seconds and the peak memory of whole commands, at a size and at ten times it.

Usage: python -m bench.races.costs [--only NAME...] [--times 1 10] [--out FILE].
It needs Linux, and downloads two models.
"""

import csv
import gzip
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from openpyxl import Workbook
from openpyxl.styles import Font

import numbaformer as nf
from bench import sides

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENCY = f"""
import time, numbaformer as nf
pipe = nf.load({MINILM!r})
embed = lambda: pipe.embed(["A warm and funny film about two old friends who meet again."])
print(len(embed()), flush=True)
input()
end, calls = time.perf_counter() + 4, 0
while time.perf_counter() < end:
    calls += len(embed())
print(4000 / calls)
"""


def texts(count: int, words: int) -> Iterator[str]:
    """Of made-up words, as frequent as Zipf's law has them."""
    random = np.random.default_rng(0)
    lexicon = np.array(
        ["".join(random.choice(list("etaoinshrdlucm"), random.integers(2, 9))) for _ in range(30_000)]
    )
    for first in range(0, count, 10_000):
        chosen = random.zipf(1.2, (min(10_000, count - first), words)) % len(lexicon)
        yield from map(" ".join, lexicon[chosen].tolist())


def table(name: str, rows: int, labels: int, words: int = 18) -> str:
    with open(name, "w", newline="") as file:
        csv.writer(file).writerow(["text", "label"])
        csv.writer(file).writerows((text, f"c{i % labels}") for i, text in enumerate(texts(rows, words)))
    return name


def written(name: str, text: str) -> str:
    Path(name).write_text(text)
    return name


def trained(labels: int) -> str:
    nf.train("classify", table("own.csv", 3 * labels + 40, labels, 4), out="model", steps=1, progress=False)
    return "model"


def many_rows(times: int) -> str:
    return f"train classify {table('rows.csv', 1_000_000 * times, 5)} --out run --steps 1"


def many_tagged_words(times: int) -> str:
    with open("words.conll", "w") as file:
        for text in texts(100_000 * times, 18):
            file.write(
                "".join(f"{word}\t{'B-x' if len(word) == 8 else 'O'}\n" for word in text.split()) + "\n"
            )
    return "train tag words.conll --out run --steps 1"


def many_labels(times: int) -> str:
    return f"predict {trained(5000)} {written('lines.txt', chr(10).join(texts(2000 * times, 12)))}"


def stray_cell(times: int) -> str:
    book = Workbook()
    for row in [("text", "label"), *((text, "ab"[i % 2]) for i, text in enumerate(texts(40 * times, 12)))]:
        book.active.append(row)
    book.active["D1048576"].font = Font(bold=True)
    book.save("stray.xlsx")
    return "train classify stray.xlsx --out run --steps 1"


def no_spaces(times: int) -> str:
    bases = "".join(np.random.default_rng(0).choice(list("ACGT"), 250_000 * times))
    return f"train lm {written('dna.txt', bases)} --out run --steps 1"


def new_keys(times: int) -> str:
    rows = enumerate(texts(20_000 * times, 8))
    lines = (json.dumps({"text": text, "label": i % 2, "seen": {f"user {i}": 1}}) for i, text in rows)
    return f"train classify {written('keys.jsonl', chr(10).join(lines))} --out run --steps 1"


def long_line(times: int) -> str:
    return f"embed {MINILM} {written('line.txt', 'some words ' * (910_000 * times))}"


def endless_line(times: int) -> str:
    Path("line.txt.gz").write_bytes(gzip.compress(b"a" * (1 << 20)) * 2048 * times)
    return "train lm line.txt.gz --out run --steps 1"


def deep_json(times: int) -> str:
    nested = '{"text": ' + "[" * 100_000 * times + "]" * 100_000 * times + "}"
    return f"train classify {written('deep.jsonl', nested)} --out run --steps 1"


def many_layers(times: int) -> str:
    path = Path(trained(2), "config.json")
    path.write_text(path.read_text().replace('"encoder_layers": 4', f'"encoder_layers": {100_000 * times}'))
    return f"predict model {written('line.txt', 'a')}"


def fine_tuning(times: int) -> str:
    data = written("text.txt", "\n".join(texts(500 * times, 18)))
    return f"train lm {data} --from {SMOLLM} --out run --steps 2 --batch-size 1"


COMMANDS: list[Callable[[int], str]] = [many_rows, many_tagged_words, many_labels, stray_cell, no_spaces]
COMMANDS += [new_keys, long_line, endless_line, deep_json, many_layers, fine_tuning]


def measure(command: str) -> dict[str, Any]:
    """The peak is the process's own high-water mark, mapped files included."""
    start, peak = time.perf_counter(), 0.0
    words = [sys.executable, "-m", "numbaformer", *command.split()]
    with (
        open("errors", "w") as errors,
        subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=errors) as process,
    ):
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = int(line.split()[1]) * 1024 / 1e6 if line.startswith("VmHWM") else peak
            time.sleep(0.01)
    refusal = {"refusal": Path("errors").read_text().splitlines()[-1]} if process.returncode else {}
    return {"seconds": round(time.perf_counter() - start, 1), "MB": round(peak), **refusal}


def latency(processes: int) -> float:
    """Milliseconds to embed one sentence, in each of this many processes at once."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    all_of_them: list[Any] = [
        subprocess.Popen([sys.executable, "-c", LATENCY], **pipes) for _ in range(processes)
    ]
    for each in all_of_them:
        each.stdout.readline()
    for each in all_of_them:
        print(file=each.stdin, flush=True)
    return max(float(each.communicate()[0]) for each in all_of_them)


def shared_cores(rounds: int) -> dict[str, float]:
    runs = [(latency(1), latency(2)) for _ in range(rounds)]
    names = "alone, ms", "beside another, ms"
    return {
        name: round(statistics.median(each), 2)
        for name, each in zip(names, zip(*runs, strict=True), strict=True)
    }


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    results = sides.saved(options)

    def note(name: str, find: Callable[[], Any]) -> None:
        if not options.only or name.split()[0] in options.only:
            with TemporaryDirectory() as scratch, chdir(scratch):
                results[name] = find()
            print(f"{name}: {results[name]}", flush=True)
            sides.save(options, results)

    note("shared_cores", lambda: shared_cores(options.rounds))
    for times in options.times:
        for prepare in COMMANDS:
            note(f"{prepare.__name__} {times}x", lambda p=prepare, times=times: measure(p(times)))


if __name__ == "__main__":
    main()
