"""What int8 costs real models on several kinds of text: `python -m bench.races.rounding DATA`."""

import argparse
import csv
import inspect
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numbaformer as nf
from bench import sides
from numbaformer.data.lines import read_lines
from numbaformer.tasks.translate import score

GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
PRECISIONS = "float32", "int8"


def kinds_of_text(data: Path) -> dict[str, list[str]]:
    def lines(path: str) -> list[str]:
        return [line for line in read_lines(data / path) if line.strip()]

    questions = csv.reader(lines("banking77/valid.csv.gz")[1::30])
    return {
        "film reviews": [line.partition(" ")[2] for line in lines("sst2/stsa.binary.dev.gz")[:200]],
        "plays": lines("tinyshakespeare/input.txt.gz")[-150:],
        "questions": [row[0] for row in questions],
        "German": lines("multi30k/val.de.gz")[:60],
        "code": inspect.getsource(argparse.HelpFormatter).splitlines()[:120],
    }


def perplexities(model: str, texts: dict[str, list[str]]) -> dict[str, Any]:
    found: dict[str, Any] = {kind: {} for kind in texts}
    with TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        for precision in PRECISIONS:
            pipe = nf.load(model, precision=precision)
            for kind, lines in texts.items():
                path.write_text("\n".join(lines), encoding="utf-8")
                found[kind][precision] = round(pipe.evaluate(path)["perplexity"], 3)
    return found


def cosines(texts: dict[str, list[str]]) -> dict[str, Any]:
    exact, rounded = (nf.load(MINILM, precision=each) for each in PRECISIONS)
    found = {}
    for kind, lines in texts.items():
        each = (exact.embed(lines) * rounded.embed(lines)).sum(1)
        found[kind] = {"mean": round(float(each.mean()), 5), "least": round(float(each.min()), 5)}
    return found


def bleu(data: Path) -> dict[str, float]:
    sources, references = ([*read_lines(data / f"multi30k/val.{side}.gz")][:200] for side in ("en", "de"))
    found = {}
    for precision in PRECISIONS:
        pipe = nf.load(T5, precision=precision)
        translations = pipe.predict(sources, prefix="translate English to German: ", beams=1)
        found[precision] = round(score(translations, references)["bleu"], 2)
    return found


def main() -> None:
    parser, jobs = sides.parser(__doc__), ["distilgpt2", "SmolLM2", "MiniLM", "t5-small"]
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    options = parser.parse_args()
    texts, results = kinds_of_text(options.data), sides.saved(options)
    measures = {
        "distilgpt2": lambda: perplexities(GPT2, texts),
        "SmolLM2": lambda: perplexities(SMOLLM, texts),
        "MiniLM": lambda: cosines(texts),
        "t5-small": lambda: bleu(options.data),
    }
    for job in options.only:
        results[job] = measures[job]()
        print(job, results[job], flush=True)
        sides.save(options, results)


if __name__ == "__main__":
    main()
