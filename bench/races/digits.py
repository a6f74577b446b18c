"""Fine-tunes whisper-tiny on spoken digits with no options: `python -m bench.races.digits DATA`.

Each speaker's job learns from the other four, and is scored on that one. `race` times the whole command
beside transformers, which is given the same short window.
"""

import csv
import shutil
from pathlib import Path
from typing import Any

import numbaformer as nf
from bench import sides

WHISPER = "openai/whisper-tiny"
SPEAKERS = "george", "jackson", "nicolas", "theo", "yweweler"


def split(speaker: str, options: Any) -> tuple[Path, Path]:
    """The other speakers' table, and this one's."""
    rows = []
    for table in sorted(options.data.glob("spoken_digits/*/metadata.csv")):
        _, *own = csv.reader(table.read_text("utf-8").splitlines())
        rows += [(table.parent.resolve() / name, text) for name, text in own]
    tables = options.runs / f"without-{speaker}.csv", options.runs / f"{speaker}.csv"
    for table, is_theirs in zip(tables, (False, True), strict=True):
        with table.open("w", encoding="utf-8", newline="") as file:
            chosen = [row for row in rows if (speaker in row[0].name) == is_theirs]
            csv.writer(file).writerows([("file", "text"), *chosen])
    return tables


def score(speaker: str, options: Any) -> dict[str, Any]:
    """It goes on from any earlier run in `--runs`."""
    train, test = split(speaker, options)
    out = options.runs / speaker
    nf.train("transcribe", train, from_=WHISPER, out=out, resume=True, threads=options.threads)
    return nf.load(out).evaluate(test)


def race(options: Any) -> dict[str, Any]:
    train, test = split(SPEAKERS[-1], options)
    out, peer = options.runs / "race", options.runs / "peer"
    shutil.rmtree(out, ignore_errors=True)
    ours = sides.measured("numbaformer", "train", "transcribe", train, "--from", WHISPER, "--out", out)
    theirs = sides.measured("bench.peers.whisper_tuning", out, peer, **sides.KEEP_MEMORY)
    return {
        "numbaformer": ours | nf.load(out).evaluate(test),
        "transformers": theirs | nf.load(peer).evaluate(test),
    }


def measure(name: str, options: Any) -> dict[str, Any]:
    return race(options) if name == "race" else score(name, options)


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SPEAKERS, "race"], default=[*SPEAKERS, "race"])
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
