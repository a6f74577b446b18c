"""A part of `bench.races.tasks`: what continuous batching gains `predict`, and speculation a lone client."""

import http.client
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numbaformer as nf
from bench.races.serving import NEW_TOKENS, PROMPTS, ask, server
from numbaformer.inference.engine import NativeEngine

_PASSAGE = (
    "The ferry leaves the harbour at seven, calls at two islands, and returns before dark. Passengers may "
    "bring bicycles, but must book a place for a car. In winter it sails only on Mondays and Fridays."
)
LONE = {"an answer that quotes its prompt": f"Repeat this text exactly: {_PASSAGE}", "a story": PROMPTS[16]}
# Sums, three of which also ask for a long answer.
_UNEQUAL = [f"What is {a} + {b}?" for a in range(1, 24) for b in (2, 5, 7)]
_UNEQUAL[::23] = [f"{_UNEQUAL[i]} Then write a long story about it." for i in range(0, len(_UNEQUAL), 23)]


class _FixedBatches:
    """An engine with no continuous batching, as an export's is."""

    def __init__(self, engine: NativeEngine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        if name == "continuous_runner":
            raise AttributeError(name)
        return getattr(self._engine, name)


def _gain(ours: Callable[[], Any], plain: Callable[[], Any], rounds: int) -> float:
    ratios = []
    for _ in range(rounds):
        start, found = time.perf_counter(), ours()
        middle, expected = time.perf_counter(), plain()
        ratios.append((time.perf_counter() - middle) / (middle - start))
        if found != expected:
            raise SystemExit(f"the answers differ: {found!r} and {expected!r}")
    return round(median(ratios), 2)


def _without_speculation(port: int, prompt: str) -> str:
    body = {"texts": [prompt], "chat": True, "max_new_tokens": NEW_TOKENS, "speculate": False}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/predict", json.dumps(body).encode())
    [result] = json.loads(connection.getresponse().read())["results"]
    connection.close()
    return str(result["prediction"])


def gains(model: Any, options: Any) -> dict[str, float]:
    pipe = nf.load(model, precision=options.precision, threads=options.threads)
    fixed = nf.Pipeline(pipe.task, _FixedBatches(pipe.engine))
    both = (partial(each.predict, _UNEQUAL, chat=True, max_new_tokens=128) for each in (pipe, fixed))
    found = {"unequal answers": _gain(*both, options.rounds)}
    serve = "-m", "numbaformer", "serve", model, "--precision", options.precision
    with server(sys.executable, *serve, "--threads", options.threads) as port:
        for name, prompt in LONE.items():
            # A new number in each round keeps the prompt out of the server's prefix cache.
            ratios = []
            for text in (f"{number}. {prompt}" for number in range(options.rounds)):
                ours = partial(lambda own: ask(port, own).text, text)
                ratios.append(_gain(ours, partial(_without_speculation, port, text), 1))
            found[name] = median(ratios)
    return found
