"""Our ONNX exports beside the public ones: `python -m bench.races.exports DATA --optimum PYTHON`.

PYTHON is that of an environment with `optimum-onnx[onnxruntime]`. Each folder runs in a process of its own,
in turns, in default sessions of the same ONNX Runtime, from ids to results. Exports stay in `--runs`.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import numbaformer as nf
from bench import sides
from bench.peers import exports
from bench.peers.exports import Feeds, padded
from bench.peers.inference import MINILM, PYTORCHS_EXPORT
from bench.races.llama import PROMPT, SMOLLM
from numbaformer.data.lines import read_lines
from numbaformer.tasks.translate import score
from numbaformer.text.tokenizer import Tokenizer

Work = Callable[[Path, Feeds], Any]
MODELS = {  # each one's checkpoint, and its task in optimum
    "MiniLM": (MINILM, None),
    "DistilBERT": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past"),
    "SmolLM2": (SMOLLM, "text-generation-with-past"),
}


class Race(NamedTuple):
    work: Work
    calls: dict[str, list[Feeds]]  # by the kind of input
    scored: tuple[Work, list[Feeds]]
    score: Callable[[list[Any], list[Any]], float]  # of a side's results, given ours in float32


def _batches(rows: list[list[int]], size: int = 32) -> list[Feeds]:
    return [padded(rows[i : i + size]) for i in range(0, len(rows), size)]


def _encoder(name: str, tokenizer: Tokenizer, data: Path) -> Race:
    lines = [line.split(" ", 1) for line in read_lines(data / "sst2/stsa.binary.dev.gz")]
    rows = tokenizer.encode_batch([text for _, text in lines])
    long = [tokenizer.encode(" ".join(text for _, text in lines[i : i + 15]))[:200] for i in range(0, 60, 15)]
    calls = {"batches": _batches(rows[:64]), "one": _batches(rows[:48], 1), "long": _batches(long) * 2}
    if name == "MiniLM":

        def cosine(found: list[Any], exact: list[Any]) -> float:
            return float((np.concatenate(found) * np.concatenate(exact)).sum(1).mean())

        return Race(exports.embed, calls, (exports.embed, _batches(rows[:256])), cosine)
    order = np.argsort([len(row) for row in rows])
    labels = np.array([int(label) for label, _ in lines])[order]
    scored = exports.classify, _batches([rows[i] for i in order])
    return Race(
        exports.classify, calls, scored, lambda found, _: 100 * (np.concatenate(found) == labels).mean()
    )


def _translator(name: str, tokenizer: Tokenizer, data: Path) -> Race:
    sources, targets = (
        list(read_lines(data / f"multi30k/test_2016_flickr.{side}.gz"))[:192] for side in ("en", "de")
    )
    rows = tokenizer.encode_batch([f"translate English to German: {text}" for text in sources])

    def bleu(found: list[Any], _: list[Any]) -> float:
        return score([tokenizer.decode(row).strip() for batch in found for row in batch], targets)["bleu"]

    calls = {"batches": _batches(rows[:32]), "one": _batches(rows[:6], 1)}
    return Race(exports.translate, calls, (exports.translate, _batches(rows)), bleu)


def _language_model(name: str, tokenizer: Tokenizer, data: Path) -> Race:
    ids = tokenizer.encode("\n".join(list(read_lines(data / "tinyshakespeare/input.txt.gz"))[-1000:]))
    windows = _batches(np.reshape(ids[:1024], (2, 512)).tolist(), 1)
    calls = {"one": _batches([tokenizer.encode(PROMPT)])}
    return Race(exports.write, calls, (exports.loss, windows), lambda found, _: np.exp(np.mean(found)))


def folders(name: str, options: Any) -> dict[str, Path]:
    """By the side and the precision."""
    (checkpoint, task), root, found = MODELS[name], options.runs / name, {}
    for precision in ("float32", "int8", "int4")[: 3 if name == "SmolLM2" else 2]:
        if not (folder := root / precision).exists():
            flags = {} if precision == "float32" else {precision: True}
            nf.export.to_onnx(nf.load(checkpoint), folder, **flags)
        found[f"ours {precision}"] = folder
    if task:
        theirs = exports.optimum_export(options.optimum, checkpoint, task, root / "optimum")
        found |= {f"peer {precision}": folder for precision, folder in theirs.items()}
    else:
        for precision, file in (("float32", "model"), ("int8", "model_quantized")):
            (folder := root / "public" / precision).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download(PYTORCHS_EXPORT, f"onnx/{file}.onnx"), folder / "model.onnx")
            found[f"peer {precision}"] = folder
    if options.released and name == "SmolLM2":
        if not (folder := root.absolute() / "released").exists():
            command = [sys.executable, "-m", "numbaformer", "export", checkpoint, "--int8", "--out", folder]
            subprocess.run(command, check=True, cwd=options.released, env=os.environ | {"PYTHONPATH": ""})
        found["released int8"] = folder
    return found


def timed(work: Work, folder: Path, calls: list[Feeds]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    results = [work(folder, feeds) for feeds in calls]
    return (time.perf_counter() - start) / len(calls), results


def measure(name: str, options: Any) -> dict[str, Any]:
    found = folders(name, options)
    make = {"t5-small": _translator, "SmolLM2": _language_model}.get(name, _encoder)
    race = make(name, Tokenizer.load(found["ours float32"]), options.data)
    results: dict[str, Any] = {"onnxruntime": version("onnxruntime")}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in found}

        def run(side: str, work: Work, calls: list[Feeds]) -> tuple[float, list[Any]]:
            time.sleep(0.05)  # until the last side's threads stop spinning
            return pools[side].submit(timed, work, found[side], calls).result()

        outputs = {side: run(side, *race.scored)[1] for side in found}
        for side, folder in found.items():
            size = sum(file.stat().st_size for file in folder.glob("*.onnx*"))
            value = float(race.score(outputs[side], outputs["ours float32"]))
            results[side] = {"mb": round(size / 1e6, 2), "score": round(value, 4)}
        for kind, calls in race.calls.items():
            rounds = [
                {side: run(side, race.work, calls)[0] for side in found} for _ in range(1 + options.rounds)
            ]
            for side in found:
                results[side][kind] = sides.summary([each[side] for each in rounds[1:]])
    return results


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--optimum", type=Path, help="a Python that has optimum-onnx")
    parser.add_argument(
        "--released", type=Path, help="a checkout whose int8 export of SmolLM2 joins the race"
    )
    sides.run_each(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
