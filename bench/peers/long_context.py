"""One side of `bench.races.long_context`. It is run as a script, so that any checkout can supply numbaformer.

Its argument is its settings as JSON. Each line of input is a prompt and a count of new tokens, and each line
of output is the seconds until the first token and the tokens a second after it.
"""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Writer = Callable[[str, int], Iterator[Any]]


def ours(path: str, threads: int, precision: str) -> Writer:
    """A piece of a stream is at least one token, so counting pieces does not flatter it."""
    import numbaformer as nf

    logging.getLogger("numbaformer").setLevel(logging.ERROR)
    pipe = nf.load(path, precision=precision, threads=threads)

    def write(prompt: str, count: int) -> Iterator[str]:
        return pipe.stream(prompt, speculate=False, min_new_tokens=count, max_new_tokens=count)

    return write


def llama_cpp(path: str, threads: int, context: int, flash: bool, cache: str) -> Writer:
    import llama_cpp

    kind = getattr(llama_cpp, f"GGML_TYPE_{cache}")
    settings = {"n_threads": threads, "n_threads_batch": threads, "type_k": kind, "type_v": kind}
    model = llama_cpp.Llama(path, n_ctx=context, flash_attn=flash, verbose=False, **settings)

    def write(prompt: str, count: int) -> Iterator[int]:
        """The greedy loop is written out, since its Python sampler would slow it."""
        model.reset()
        ids = model.tokenize(prompt.encode(), add_bos=False)
        for _ in range(count):
            model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield ids[0]

    return write


def main() -> None:
    settings = json.loads(sys.argv[1])
    write = (ours if "precision" in settings else llama_cpp)(**settings)
    for line in sys.stdin:
        prompt, count = json.loads(line)
        start = time.perf_counter()
        first, *later = [time.perf_counter() for _ in write(prompt, count)]
        print(json.dumps([first - start, len(later) / (later[-1] - first)]), flush=True)


if __name__ == "__main__":
    main()
