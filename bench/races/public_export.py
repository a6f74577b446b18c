"""MiniLM beside its public ONNX models, on SST-2's reviews: `python -m bench.races.public_export DATA`.

Each side runs in a process of its own, in turns, from text to vector. ONNX Runtime cannot be held to AVX2, so
with `--avx2` it keeps all of the processor's instructions.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from bench import sides
from bench.peers.inference import MINILM, PYTORCHS_EXPORT, sorted_batches
from bench.races.tasks import open_ours, timed
from numbaformer.data.lines import read_lines

_GRAPHS = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}


def race(precision: str, options: Any) -> dict[str, Any]:
    texts = [line.partition(" ")[2] for line in read_lines(options.data / "sst2/stsa.binary.dev.gz")]
    graph, vocabulary = (
        hf_hub_download(PYTORCHS_EXPORT, _GRAPHS[precision]),
        hf_hub_download(MINILM, "tokenizer.json"),
    )
    ours = open_ours, "embed", MINILM, precision, options.threads
    theirs = sorted_batches, Path(graph), Path(vocabulary), options.threads
    context, results = multiprocessing.get_context("spawn"), {}
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        for name, calls in (("one", [[text] for text in texts[:100]]), ("batch", [texts[:256]])):
            rounds = []
            for _ in range(1 + options.rounds):
                time.sleep(0.1)  # until the peer's threads stop spinning
                rounds.append(
                    [first.submit(timed, ours, calls).result(), second.submit(timed, theirs, calls).result()]
                )
            own, peer = (
                sides.summary([seconds for seconds, _ in side]) for side in zip(*rounds[1:], strict=True)
            )
            speed = median(b / a for a, b in zip(own["rounds_ms"], peer["rounds_ms"], strict=True))
            (_, found), (_, expected) = rounds[-1]
            cosine = float(np.mean((found * expected).sum(1)))
            if cosine < 0.9:
                raise SystemExit(f"in {precision} the sides' vectors have a cosine of only {cosine:.3f}")
            results[name] = {"ours": own, "peer": peer, "speed": round(speed, 2), "cosine": round(cosine, 4)}
    return results


def main() -> None:
    parser = sides.data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_GRAPHS), default=list(_GRAPHS))
    options = parser.parse_args()
    os.environ |= sides.AVX2 if options.avx2 else {}
    sides.run_each(options, race)


if __name__ == "__main__":
    main()
