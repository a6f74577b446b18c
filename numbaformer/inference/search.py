"""Running requests to their ends, whole or as a stream. A result never depends on the rest of its batch."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from numbaformer.data.batching import batch_by_length
from numbaformer.errors import InputError
from numbaformer.inference.beams import BeamSearch
from numbaformer.inference.constraints import NONE, Constraints
from numbaformer.inference.protocol import Engine as Engine
from numbaformer.inference.protocol import Tokens
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.runner import BatchRunner, Runner
from numbaformer.inference.sampling_parameters import GREEDY, SamplingParameters
from numbaformer.inference.scheduler import Budget, Scheduler

End: TypeAlias = int | Sequence[int] | None  # the token, or any of the tokens, that ends a text

USUAL_ANSWER = 256  # tokens. Few answers are longer, and the KV cache grows for those that are
_ALL_AT_ONCE = Budget(answer_tokens=USUAL_ANSWER)


class Generation(NamedTuple):
    """How a task's search starts and stops, for a graph that holds the search itself."""

    start: int | None  # a translator's first token
    ends: tuple[int, ...]  # any of these ends a text
    length_ratio: int  # the default limit is length_ratio · the tokens given + spare_tokens
    spare_tokens: int
    max_length: int
    constraints: Constraints = NONE
    sampling: SamplingParameters = GREEDY  # with its beams, least length and penalties


class Hypothesis(NamedTuple):
    """What followed one prefix."""

    tokens: list[int]  # without the end token
    log_prob: float  # of the tokens, and of the end token if there was one
    ended: bool  # by an end token, and not by the limit


def complete(engine: Engine, requests: list[Request], budget: Budget = _ALL_AT_ONCE) -> None:
    """Run requests that share their rules, until each has its tokens."""
    if not requests:
        return
    beams, max_length = requests[0].rules.sampling.beams, engine.max_length
    costs = [budget.cost(request, max_length) for request in requests]
    if beams == 1:
        # Where a batch cannot be joined, it should hold requests of like lengths.
        order = sorted(range(len(requests)), key=costs.__getitem__)
        for _ in _steps(engine, [requests[i] for i in order], budget):
            pass
        return
    for batch in batch_by_length(costs, tokens=budget.tokens // beams, rows=budget.rows // beams):
        search = BeamSearch(engine, [requests[i] for i in batch])
        while search.is_busy:
            search.step()


def stream(engine: Engine, request: Request) -> Generator[int, None, None]:
    """The request's answer, a token at a time. The model runs only when the next token is asked for."""
    if request.rules.sampling.beams > 1:
        raise InputError("beam search cannot stream: it knows its first token only at the end")
    return _streamed(engine, request)


def _streamed(engine: Engine, request: Request) -> Generator[int, None, None]:
    given = 0
    with closing(_steps(engine, [request], _ALL_AT_ONCE)) as steps:
        for _ in steps:
            new = request.answer[given:]  # several, where a grammar forces them
            given += len(new)
            yield from new


def _steps(engine: Engine, requests: list[Request], budget: Budget) -> Generator[None, None, None]:
    scheduler = Scheduler(_runner(engine, requests, budget), budget)
    scheduler.waiting.extend(requests)
    try:
        while scheduler.is_busy:
            scheduler.step()
            yield
    finally:
        scheduler.abort()  # an engine may keep its runner for the next call
    for request in requests:
        if request.error:
            raise request.error


def _runner(engine: Engine, requests: list[Request], budget: Budget) -> Runner:
    first, max_length = requests[: budget.rows], engine.max_length
    if requests[0].source is not None or not hasattr(engine, "continuous_runner"):
        return BatchRunner(engine)
    # A batch is prefilled again whenever a text outgrows the context, so such texts start together.
    if len(requests) > 1 and any(each.may_outgrow(max_length) for each in requests):
        return BatchRunner(engine)
    tokens = sum(budget.cost(request, max_length) for request in first)
    runner: Runner = engine.continuous_runner(len(first), min(tokens, budget.tokens))
    return runner


def generate(
    engine: Engine,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    limits: int | Sequence[int],
    end: End,
    sampling: SamplingParameters = GREEDY,
    constraints: Constraints = NONE,
) -> list[Hypothesis]:
    """Continue each prefix until the token `end`, or for at most its limit of tokens, `end` included."""
    if sources is not None and len(sources) != len(prefixes):
        raise InputError(f"there are {len(prefixes)} prefixes but {len(sources)} sources")
    if any(len(prefix) == 0 for prefix in prefixes):
        raise InputError("a prompt needs at least one token")
    ends = np.array([] if end is None else end, np.int64).reshape(-1)
    rules = Rules(sampling, tuple(ends.tolist()), constraints)
    requests = []
    for i, limit in enumerate(np.broadcast_to(limits, len(prefixes)).tolist()):
        if limit is None or limit < 1:
            raise InputError(f"the limit on new tokens must be at least 1, not {limit}")
        requests.append(Request(list(prefixes[i]), limit, rules, None if sources is None else sources[i], i))
    complete(engine, requests)
    return [Hypothesis(each.answer, each.log_prob, each.finish_reason == "end") for each in requests]
