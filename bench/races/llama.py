"""Races llama.cpp at reading a prompt and at writing: `python -m bench.races.llama DATA`.

It needs `pip install llama-cpp-python`, which compiles llama.cpp for this processor. Each side runs in a
process of its own, in turns, from text to text. Perplexity is on the same windows for all, and memory is the
peak after loading and writing once. Results are added to those in `--out`.
"""

import logging
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import numbaformer as nf
from bench import datasets, sides
from bench.peers import llama as llama_files
from numbaformer.core.logits import log_softmax
from numbaformer.pretrained.hub import download
from numbaformer.text.tokenizer import Tokenizer

SMOLLM, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The history of the city begins with"
WINDOW, WINDOWS = 512, 4
NEW_TOKENS = {"smollm2": 128, "1b": 32}
THEIRS = {"int8": "Q8_0", "int4": "Q4_0"}
SAMPLING = {"sampling": {"temperature": 0.8}, "top-p": {"temperature": 0.8, "top_p": 0.9}}


class Side(NamedTuple):
    name: str
    precision: str
    path: Path
    threads: int


class Ours:
    def __init__(self, side: Side) -> None:
        logging.getLogger("numbaformer").setLevel(logging.ERROR)
        self.pipe = nf.load(side.path, precision=side.precision, threads=side.threads)
        self.speculate = "no speculation" not in side.name

    def write(self, prompt: str, count: int, **options: Any) -> str:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return self.pipe.predict([prompt], speculate=self.speculate, **lengths, **options)[0]

    def logits(self, ids: list[int]) -> Any:
        return self.pipe.engine.logits([ids])


class LlamaCpp:
    def __init__(self, side: Side) -> None:
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), side.threads)
        self.settings = {"n_ctx": 2 * WINDOW, "flash_attn": "flash" in side.name, "verbose": False, **threads}
        self.library, self.model = llama_cpp, llama_cpp.Llama(str(side.path), **self.settings)

    def write(self, prompt: str, count: int) -> str:
        """The greedy loop is written out, since its Python sampler would slow it."""
        model, written = self.model, []
        ids = model.tokenize(prompt.encode(), add_bos=False)
        model.reset()
        for _ in range(count):
            model.eval(written[-1:] or ids)
            logits = self.library.llama_get_logits_ith(model.ctx, -1)
            written.append(int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax()))
        return model.detokenize(written).decode(errors="replace")

    def logits(self, ids: list[int]) -> Any:
        model = self.library.Llama(self.model.model_path, logits_all=True, **self.settings)
        model.eval(ids)
        return np.array(model.scores[: len(ids)])


@cache
def _opened(side: Side) -> Any:
    return (Ours if side.name.startswith("numbaformer") else LlamaCpp)(side)


def seconds(side: Side, prompt: str, count: int, options: dict[str, Any]) -> float:
    model, start = _opened(side), time.perf_counter()
    model.write(prompt, count, **options)
    return time.perf_counter() - start


def megabytes() -> int:
    return round(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6)


def perplexity(side: Side, ids: list[int]) -> float:
    losses = [
        -log_softmax(_opened(side).logits(window))[np.arange(WINDOW - 1), window[1:]].mean()
        for window in np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW)).tolist()
    ]
    return round(float(np.exp(np.mean(losses))), 3)


def entrants(name: str, scratch: Path, threads: int) -> list[Side]:
    folder = download(SMOLLM, contents=True)
    folder = folder if name == "smollm2" else llama_files.write_random(folder, scratch / name)
    exact, found = llama_files.write_gguf(folder, scratch / f"{name}-gguf"), []

    def ours(precision: str) -> list[Side]:
        return [Side(f"numbaformer{end}", precision, folder, threads) for end in ("", ", no speculation")]

    def theirs(precision: str, path: Path) -> list[Side]:
        return [Side(f"llama.cpp{end}", precision, path, threads) for end in ("", ", flash attention")]

    if name == "smollm2":
        found += ours("float32")
        nf.load(folder).save(wide := scratch / "float32")
        found.append(Side("numbaformer, no speculation, from a float32 file", "float32", wide, threads))
        found += theirs("float16", exact)
    for precision, kind in THEIRS.items():
        found += ours(precision) + theirs(precision, llama_files.quantised(exact, kind))
    return found


def race(name: str, found: list[Side], texts: dict[str, list[int]], long: str, rounds: int) -> list[Any]:
    count, results = (
        NEW_TOKENS[name],
        {side: {"side": side.name, "precision": side.precision} for side in found},
    )

    def jobs(side: Side) -> dict[str, tuple[Any, ...]]:
        """The tokens that count, and the arguments."""
        samples = name == "smollm2" and "no speculation" in side.name and side.precision in THEIRS
        sampled = {job: (count, PROMPT, count, how) for job, how in SAMPLING.items() if samples}
        return {"reading": (WINDOW, long, 1, {}), "writing": (count, PROMPT, count, {}), **sampled}

    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        for side in found if name == "smollm2" else ():  # which also compiles the kernels
            with ProcessPoolExecutor(1, context) as pool:
                pool.submit(seconds, side, PROMPT, 8, {}).result()
                if "," not in side.name:
                    scores = {key: pool.submit(perplexity, side, ids).result() for key, ids in texts.items()}
                    results[side]["perplexity"] = scores
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in found}
        for side, pool in pools.items():
            pool.submit(seconds, side, PROMPT, count, {}).result()
            results[side]["mb"] = pool.submit(megabytes).result()
            pool.submit(seconds, side, long, 1, {}).result()
        for _ in range(rounds):
            for side, pool in pools.items():
                time.sleep(0.2)  # until the last side's threads stop spinning
                for job, (tokens, *arguments) in jobs(side).items():
                    rate = tokens / pool.submit(seconds, side, *arguments).result()
                    results[side].setdefault(job, []).append(round(rate, 1))
    return list(results.values())


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(NEW_TOKENS), default=list(NEW_TOKENS))
    options, jobs = parser.parse_args(), ("reading", "writing", *SAMPLING)
    results = sides.saved(options) | {"llama-cpp-python": version("llama-cpp-python")}
    tokenizer = Tokenizer.load(download(SMOLLM, contents=True) / "tokenizer.json")
    sides.print_row("Side", "Precision", *jobs, "MB", "Perplexity", heading=True)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        plays, reviews = (
            datasets.files(name, options.data, scratch)[2][0] for name in ("tinyshakespeare", "sst2")
        )
        texts = {"plays": plays.read_text(), "reviews": re.sub(r"(?m)^\d\t", "", reviews.read_text("utf-8"))}
        ids = {key: tokenizer.encode(text, special_tokens=False) for key, text in texts.items()}
        for name in options.only:
            found, long = entrants(name, scratch, options.threads), tokenizer.decode(ids["plays"][:WINDOW])
            results[name] = race(name, found, ids, long, options.rounds)
            for each in results[name]:
                rates = (spread(each[job]) if job in each else "" for job in jobs)
                sides.print_row(
                    each["side"], each["precision"], *rates, each["mb"], each.get("perplexity", "")
                )
            sides.save(options, results)


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.1f} ({min(rates):,.1f}–{max(rates):,.1f})"


if __name__ == "__main__":
    main()
