"""Races llama.cpp on short and long prompts, with SmolLM2: `python -m bench.races.long_context DATA`.

It needs what `bench.races.llama` does. Each side runs in a process of its own, in turns, from text to text.
llama.cpp is tried in several settings, and goes on in each that wins a job. `--other CHECKOUT` adds another
checkout of numbaformer. `--avx2` holds only numbaformer to AVX2: llama.cpp runs as it was compiled.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench import datasets, sides
from bench.peers import llama as llama_files
from bench.peers import long_context
from bench.races.llama import SMOLLM, THEIRS, spread
from numbaformer.pretrained.hub import download
from numbaformer.text.tokenizer import Tokenizer

LENGTHS, NEW_TOKENS = (8, 512, 4096), 64
JOBS = "prefill 512", "prefill 4096", "decode after 8", "decode after 4096"
LLAMA_CPP = {
    "llama.cpp": {"flash": False, "cache": "F16"},
    "llama.cpp, flash attention": {"flash": True, "cache": "F16"},
    "llama.cpp, flash attention, Q8_0 cache": {"flash": True, "cache": "Q8_0"},
}


def start(settings: dict[str, Any], environment: dict[str, str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-P", long_context.__file__, json.dumps(settings)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=os.environ | environment, **pipes)


def one_round(side: subprocess.Popen[str], prompts: dict[int, str]) -> dict[str, float]:
    """Tokens a second in each job."""
    assert side.stdout
    time.sleep(0.2)  # until the last side's threads stop spinning
    rates = {}
    for length, prompt in prompts.items():
        print(json.dumps([prompt, NEW_TOKENS]), file=side.stdin, flush=True)
        wait, rate = json.loads(side.stdout.readline())
        rates |= {f"prefill {length}": length / wait, f"decode after {length}": rate}
    return {job: round(rate, 1) for job, rate in rates.items() if job in JOBS}


def race(entrants: dict[str, subprocess.Popen[str]], prompts: dict[int, str], rounds: int) -> dict[str, Any]:
    for side in entrants.values():
        one_round(side, {length: prompts[length] for length in LENGTHS[:2]})
    first = {name: one_round(side, prompts) for name, side in entrants.items()}
    peers = [name for name in entrants if name in LLAMA_CPP]
    winners = {max(peers, key=lambda name: first[name][job], default=None) for job in JOBS}
    results = {name: {job: [rate] for job, rate in rates.items()} for name, rates in first.items()}
    for _ in range(rounds - 1):
        for name, side in entrants.items():
            if name in winners or name not in LLAMA_CPP:
                for job, rate in one_round(side, prompts).items():
                    results[name][job].append(rate)
    return results


def main() -> None:
    parser = sides.parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--other", type=Path, help="another checkout of numbaformer")
    parser.add_argument("--peers", nargs="*", choices=list(LLAMA_CPP), default=list(LLAMA_CPP))
    parser.set_defaults(precision="int4")
    options, folder = parser.parse_args(), download(SMOLLM, contents=True)
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        plays = datasets.files("tinyshakespeare", options.data, Path(scratch))[2][0]
        ids = tokenizer.encode(plays.read_text(), special_tokens=False)
        prompts = {length: tokenizer.decode(ids[:length]) for length in LENGTHS}
        exact = llama_files.write_gguf(folder, Path(scratch) / "gguf")
        gguf = llama_files.quantised(exact, THEIRS[options.precision])

        ours = {"path": str(folder), "threads": options.threads, "precision": options.precision}
        theirs = {"path": str(gguf), "threads": options.threads, "context": LENGTHS[-1] + 256}
        held = sides.AVX2 if options.avx2 else {}
        entrants = {"numbaformer": start(ours, held)}
        if options.other:
            entrants["the other checkout"] = start(ours, held | {"PYTHONPATH": str(options.other)})
        entrants |= {name: start(theirs | LLAMA_CPP[name], {}) for name in options.peers}
        for side in entrants.values():
            stack.enter_context(side)
        results = race(entrants, prompts, options.rounds)

    sides.print_row("Side", *JOBS, heading=True)
    for name, rates in results.items():
        sides.print_row(name, *(spread(rates[job]) for job in JOBS))
    sides.save(options, {"llama-cpp-python": version("llama-cpp-python"), "smollm2": results})


if __name__ == "__main__":
    main()
