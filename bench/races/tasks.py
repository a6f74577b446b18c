"""Every task beside its peer, in Python, the server and a command: `python -m bench.races.tasks DATA`.

The inputs are XQuAD's: one question at a time, many questions, and a few paragraphs. Each side has a process
of its own, and they take turns. A peer has no server, so it is called from Python there too. A command's time
includes its start, from files that are already in the precision. It needs `pip install ctranslate2`. The
peers' files are converted once, into `--runs`.
"""

import http.client
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from gzip import decompress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides
from bench.peers import tasks as peers
from bench.races import batching
from bench.races.serving import server

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Each task's model, and how many short inputs and long ones take it a fraction of a second.
MODELS = {
    "classify": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 64, 4),
    "score": ("cross-encoder/ms-marco-MiniLM-L6-v2", 64, 12),
    "embed": (MINILM, 160, 16),
    "rank": (MINILM, 160, 16),
    "tag": ("dslim/bert-base-NER", 48, 3),
    "answer": ("distilbert/distilbert-base-cased-distilled-squad", 24, 4),
    "mlm": ("distilbert/distilbert-base-uncased", 48, 3),
    "lm": ("distilbert/distilgpt2", 16, 2),
    "chat": ("HuggingFaceTB/SmolLM2-135M-Instruct", 8, 2),
    "translate": ("google-t5/t5-small", 32, 2),
}
_LENGTH = {"min_new_tokens": peers.NEW_TOKENS, "max_new_tokens": peers.NEW_TOKENS}
OPTIONS: dict[str, dict[str, Any]] = {
    "lm": _LENGTH,
    "chat": {**_LENGTH, "chat": True},
    "translate": {"prefix": peers.PREFIX, "beams": 1, "split": False},
}
_LEAST_AGREEMENT = 0.5  # int8 rounds differently on each side, and greedy texts then part ways
Calls = list[list[Any]]


def workloads(task: str, data: Path) -> dict[str, Calls]:
    """The inputs of each call."""
    articles = json.loads(decompress((data / "xquad/valid.en.json.gz").read_bytes()))["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    rows = [(asked["question"], each["context"]) for each in paragraphs for asked in each["qas"]]
    short = [(question, context.partition(". ")[0]) for question, context in rows]
    long = list({context: (question, context) for question, context in rows}.values())
    long = [(question, context[:900].rpartition(" ")[0]) for question, context in long if len(context) > 750]

    def inputs(pairs: list[tuple[str, str]], side: int) -> list[Any]:
        if task in ("score", "answer"):
            return list(map(list, pairs))
        texts = [" ".join(pair[side].split()) for pair in pairs]
        if task == "mlm":
            return [text.replace(f" {text.split()[2]} ", " [MASK] ", 1) for text in texts]
        return (
            [text.rpartition(". ")[0][:450] for text in texts] if (task, side) == ("translate", 1) else texts
        )

    _, many, few = MODELS[task]
    alone = inputs(short[::7], 0)[: 2 if task in OPTIONS else 16]
    return {
        "one": [[each] for each in alone],
        "many": [inputs(short[:many], 0)],
        "long": [inputs(long[:few], 1)],
    }


def open_ours(task: str, model: Any, precision: str, threads: int) -> Callable[[list[Any]], Any]:
    pipe = nf.load(model, precision=precision, threads=threads)
    if task == "rank":
        return lambda texts: [score for _, score in sorted(pipe.rank(texts[0], texts))]
    return pipe.embed if task == "embed" else partial(pipe.predict, **OPTIONS.get(task, {}))


@cache
def _opened(opener: Callable[..., Any], *arguments: Any) -> Any:
    return opener(*arguments)


def timed(side: tuple[Any, ...], calls: Calls) -> tuple[float, Any]:
    """The seconds of a call, and the last one's results."""
    work, start = _opened(*side), time.perf_counter()
    results = [work(texts) for texts in calls]
    return (time.perf_counter() - start) / len(calls), results[-1]


def over_http(task: str, connection: http.client.HTTPConnection, calls: Calls) -> float:
    start = time.perf_counter()
    for texts in calls:
        path, body = "/predict", {"texts": texts, **OPTIONS.get(task, {})}
        if task == "embed":
            path, body = "/v1/embeddings", {"input": texts, "encoding_format": "base64"}
        elif task == "rank":
            path, body = "/v1/rerank", {"query": texts[0], "documents": texts}
        connection.request("POST", path, json.dumps(body).encode())
        response = connection.getresponse()
        answer = json.loads(response.read())
        if response.status != 200:
            raise SystemExit(f"{task}: the server answered {answer}")
    return (time.perf_counter() - start) / len(calls)


def command(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, check=True)
    return time.perf_counter() - start


def commands(task: str, model: Any, folder: Path, texts: list[Any], options: Any) -> dict[str, float]:
    """Each side's whole command, on a file."""
    theirs, ours = folder / "inputs.json", folder / "inputs.txt"
    theirs.write_text(json.dumps(texts))
    lines = (each if isinstance(each, str) else "\t".join(each).replace("\n", " ") for each in texts)
    ours.write_text("\n".join(lines) + "\n", encoding="utf-8")
    words = ["embed" if task == "embed" else "predict", model, ours, "--threads", options.threads]
    for name, value in OPTIONS.get(task, {}).items():
        flag = name.replace("_", "-")
        words += (
            [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
        )
    peer = task, folder / "peer", options.precision, options.threads, theirs
    return {
        "command": command("numbaformer", *words, "--precision", options.precision),
        "peer's command": command("bench.peers.tasks", *peer),
    }


def agrees(ours: Any, theirs: Any) -> bool:
    """The same label, entities, word or answer, the same start of a text, or nearly the same numbers."""
    if isinstance(theirs, str):
        return theirs.strip()[:12].lower() in str(ours).lower()
    if isinstance(theirs, list):
        return sorted({entity["type"] for entity in ours}) == theirs
    return bool(np.linalg.norm(ours - theirs) < 0.3 * max(1, np.linalg.norm(theirs)))


def prepared(task: str, options: Any) -> tuple[Any, Path]:
    """Our model, and the folder of both sides' files."""
    model: Any = MODELS[task][0]
    folder = options.runs / "tasks" / model.partition("/")[2]
    if not (folder / "peer" / "tokenizer.json").exists():
        (folder / "peer").mkdir(parents=True, exist_ok=True)
        peers.convert(task, model, folder / "peer")
    if options.precision == "float32":
        return model, folder
    if not (folder / options.precision).exists():
        nf.quantize(model, folder / options.precision, options.precision)
    return folder / options.precision, folder


def race(task: str, options: Any) -> dict[str, Any]:
    if task == "batching":
        return batching.gains(prepared("chat", options)[0], options)
    model, folder = prepared(task, options)
    settings = options.precision, options.threads
    entrants = {"Python": (open_ours, task, model, *settings)}
    entrants["peer"] = peers.open_peer, task, folder / "peer", *settings
    results: dict[str, Any] = {"peer": peers.name_of(task)}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in entrants}
        serve = "-m", "numbaformer", "serve", model, "--precision", options.precision
        port = stack.enter_context(server(sys.executable, *serve, "--threads", options.threads))

        for size, calls in workloads(task, options.data).items():
            rounds: dict[str, list[float]] = {"Python": [], "peer": [], "server": []}
            outputs, connection = {}, http.client.HTTPConnection("127.0.0.1", port)
            for _ in range(1 + options.rounds):
                for name, side in entrants.items():
                    seconds, outputs[name] = pools[name].submit(timed, side, calls).result()
                    rounds[name].append(seconds)
                time.sleep(0.05)  # until the peer's threads stop spinning
                rounds["server"].append(over_http(task, connection, calls))
            connection.close()
            found = {name: median(seconds[1:]) for name, seconds in rounds.items()}
            if task != "rank":
                found |= commands(task, model, folder, calls[0], options)
            results[size] = {name: float(f"{1000 * seconds:.4g}") for name, seconds in found.items()}
            if size == "many":
                results["agreement"] = round(float(np.mean(list(map(agrees, *outputs.values())))), 3)
    if results["agreement"] < _LEAST_AGREEMENT:
        raise SystemExit(f"{task}: the sides agree only to {results['agreement']}: {outputs}")
    return results


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "batching"], default=[*MODELS, "batching"])
    parser.set_defaults(precision="int8", rounds=3)
    options = parser.parse_args()
    os.environ |= sides.AVX2 if options.avx2 else {}
    sides.run_each(options, race)


if __name__ == "__main__":
    main()
