"""whisper-base beside faster-whisper and whisper.cpp: `python -m bench.races.speech DATA`.

It needs `pip install faster-whisper pywhispercpp "av<19"`. Each side runs in a process of its own, in turns,
from files to texts, greedily, and is told the language. All of a peer's settings run in the first round, and
only its fastest in the others. whisper.cpp is far the slowest, and has only the first round.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbaformer as nf
from bench import sides
from bench.peers import speech as peers
from numbaformer.data.sound import Recording, write_wav
from numbaformer.training.error_rates import error_rates

WHISPER, OURS, SLOWEST = "openai/whisper-base", "numbaformer", "whisper.cpp"
TURNS = 4  # of the eight clips in the long recording, each in another order
SETTINGS = {"clips": ("sequential", "a file a thread"), "long": ("sequential", "batched")}


class Side(NamedTuple):
    library: str
    setting: str
    open: Callable[..., peers.Transcribe]
    arguments: tuple[Any, ...]


def ours(precision: str, threads: int) -> peers.Transcribe:
    return partial(nf.load(WHISPER, precision=precision, threads=threads).predict, language="en")


@cache
def _opened(side: Side) -> peers.Transcribe:
    return side.open(*side.arguments)


def timed(side: Side, paths: list[Path]) -> tuple[float, list[str]]:
    transcribe, start = _opened(side), time.perf_counter()
    texts = transcribe(paths)
    return time.perf_counter() - start, texts


def clips(data: Path) -> dict[Path, str]:
    rows = [line.split("|") for line in (data / "ljspeech/metadata.csv").read_text("utf-8").splitlines()]
    return {data / f"ljspeech/wavs/{name}.mp3": text for name, text, _ in rows}


def long_recording(texts: dict[Path, str], path: Path) -> dict[Path, str]:
    random, paths = np.random.default_rng(0), list(texts)
    order = [paths[i] for _ in range(TURNS) for i in random.permutation(len(paths))]
    write_wav(path, np.concatenate([Recording(str(each), "").whole(30) for each in order]))
    return {path: " ".join(texts[each] for each in order)}


def entrants(workload: str, precision: str, options: Any) -> list[Side]:
    folder = peers.convert_for_faster_whisper(WHISPER, options.runs / "faster-whisper")
    found = [Side(OURS, "", ours, (precision, options.threads))]
    for setting in SETTINGS[workload]:
        arguments = folder, precision, options.threads, setting
        found.append(Side("faster-whisper", setting, peers.faster_whisper, arguments))
    if precision == "int8":
        path = peers.convert_for_whisper_cpp(WHISPER, options.runs / "whisper-q8_0.bin")
        found.append(Side(SLOWEST, "flash attention", peers.whisper_cpp, (path, options.threads)))
    return found


def race(name: str, options: Any) -> dict[str, Any]:
    workload, precision = name.split("-")
    truth = clips(options.data)
    warm_up = list(truth)[1::6]
    if workload == "long":
        truth = long_recording(truth, options.runs / "long.wav")
    found = entrants(workload, precision, options)
    seconds, texts = {side: [] for side in found}, {}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in found}
        for side, pool in pools.items():
            pool.submit(timed, side, warm_up).result()
        for _ in range(options.rounds):
            for side in found:
                time.sleep(0.2)  # until the last side's threads stop spinning
                taken, texts[side] = pools[side].submit(timed, side, list(truth)).result()
                seconds[side].append(taken)
            slowest_first = sorted(found, key=lambda side: -min(seconds[side]))
            fastest = {side.library: side for side in slowest_first}
            found = [side for side in found if side in fastest.values() and side.library != SLOWEST]

    results: dict[str, Any] = {name: version(name) for name in ("faster-whisper", "pywhispercpp", "av")}
    results["sides"] = []
    for side, rounds in seconds.items():
        ratios = [theirs / own for own, theirs in zip(seconds[found[0]], rounds, strict=False)]
        wer = error_rates(list(truth.values()), texts[side])["wer"]
        scores = {"speed": round(statistics.median(ratios), 2), "wer": round(wer, 2)}
        results["sides"].append(
            {"library": side.library, "setting": side.setting, **sides.summary(rounds), **scores}
        )
    return results


def main() -> None:
    names = [f"{workload}-{precision}" for precision in ("int8", "float32") for workload in SETTINGS]
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    sides.run_each(parser.parse_args(), race)


if __name__ == "__main__":
    main()
