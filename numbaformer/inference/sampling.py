"""Choosing a token: greedily, or with a temperature, top-k, top-p and min-p, from one random number."""

import math

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers
from numbaformer.core.logits import log_softmax
from numbaformer.inference.logits import Logits, without
from numbaformer.inference.request import Request, TokenLogProbs
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scores import check_numbers, top_k

_DEPTHS = 7, 11, 200  # how far below the highest logit the sorted ones go, at each try
_EXTREME = 1e20  # a temperature beyond this, or its inverse, draws as this does, and could overflow
_IMPOSSIBLE = -9999.0  # as OpenAI writes a log-probability of -inf, which JSON cannot hold


def choose(logits: Logits, requests: list[Request]) -> tuple[list[int], list[float]]:
    """A token for each of these requests, which share their rules, and its log-probability."""
    sampling, renormalise = requests[0].rules.sampling, requests[0].rules.constraints.renormalise
    if sampling.temperature == 0:
        ids, log_probs = logits.candidates(1, renormalise)
        return ids[:, 0].tolist(), log_probs[:, 0].tolist()

    uniform = np.array([request.random() for request in requests])
    if sampling.top_k is not None:
        ids, log_probs = logits.candidates(sampling.top_k, renormalise)
        chosen = np.arange(len(ids)), _draw_sorted(log_probs.astype(np.float64), sampling, uniform)
        return ids[chosen].tolist(), log_probs[chosen].tolist()

    drawn = []
    for row, values in enumerate(logits.whole()):
        withheld = None if logits.withheld is None else logits.withheld[row]
        drawn.append(_sample(values, withheld, sampling, uniform[row]))
    return [token for token, _ in drawn], [log_prob for _, log_prob in drawn]


def note_log_probs(logits: Logits, requests: list[Request], tokens: list[int], count: int) -> list[float]:
    """Record each chosen token's log-probability among those that were allowed, with `count` alternatives."""
    log_probs = log_softmax(logits.whole())
    best = top_k(log_probs, min(max(count, 1), log_probs.shape[1]))[:, :count]
    for request, token, row, ids in zip(requests, tokens, log_probs, best.tolist(), strict=True):
        top = [(each, float(row[each])) for each in ids if row[each] > -np.inf]
        request.logprobs.append(TokenLogProbs(token, max(float(row[token]), _IMPOSSIBLE), top))
    return [request.logprobs[-1].log_prob for request in requests]


def _sample(
    logits: NDArray[np.float32], withheld: Integers | None, sampling: SamplingParameters, uniform: float
) -> tuple[int, float]:
    """A token of the whole vocabulary, and its log-probability."""
    logits -= logits.max()
    total = _exponentials(logits).sum()
    check_numbers(total)
    log_total = math.log(total)
    if withheld is not None:
        logits = without(logits, withheld)
        highest = logits.max()
        logits, log_total = logits - highest, log_total - highest
    if withheld is not None or sampling.temperature != 1:
        total = _exponentials(logits, sampling.temperature).sum()
    token = _draw_unsorted(logits, float(total), sampling, uniform)
    return token, float(logits[token] - log_total)


def _draw_sorted(
    log_probs: NDArray[np.float64], sampling: SamplingParameters, uniform: NDArray[np.float64]
) -> NDArray[np.int64]:
    """A column of each row, whose candidates are sorted, by inverting the cumulative distribution."""
    weights = np.exp((log_probs - log_probs[:, :1]) * _inverse(sampling.temperature))
    cumulative = weights.cumsum(axis=1)
    last_in_nucleus = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(axis=1, keepdims=True)
    last_likely = (weights >= sampling.min_p).sum(axis=1, keepdims=True) - 1
    last = np.minimum(last_in_nucleus, last_likely)
    mass = np.take_along_axis(cumulative, last, axis=1)
    choices: NDArray[np.int64] = (cumulative < uniform[:, None] * mass).sum(axis=1)
    return choices


def _draw_unsorted(
    logits: NDArray[np.float32], total: float, sampling: SamplingParameters, uniform: float
) -> int:
    """The token that `_draw_sorted` would give, sorting no more of the vocabulary than the draw reaches.

    The highest logit is 0, and `total` is the sum of their exponentials at the temperature.
    """
    is_filtered = sampling.top_p < 1 or sampling.min_p > 0
    reach = total * (sampling.top_p if is_filtered else uniform)
    deepest = -math.log(sampling.min_p) if sampling.min_p else math.inf
    for depth in _DEPTHS:
        ids = np.flatnonzero(logits >= -min(depth, deepest) / _inverse(sampling.temperature))
        likely = logits[ids]
        ranked = np.sort(likely)[::-1]
        sums = _exponentials(ranked, sampling.temperature).cumsum(dtype=np.float64)
        if sums[-1] >= reach or depth >= deepest:
            break
    place = sums.searchsorted(min(reach, sums[-1]))
    if is_filtered:
        place = sums.searchsorted(uniform * sums[place])
    # Among tokens with the same logit, the lower id comes first.
    tied = ids[likely == ranked[place]]
    return int(tied[np.count_nonzero(ranked[:place] == ranked[place])])


def _exponentials(logits: NDArray[np.float32], temperature: float = 1.0) -> NDArray[np.float32]:
    if temperature == 1:
        return np.exp(logits)
    scaled: NDArray[np.float32] = logits * np.float32(_inverse(temperature))
    np.exp(scaled, out=scaled)
    return scaled


def _inverse(temperature: float) -> float:
    return 1 / min(max(temperature, 1 / _EXTREME), _EXTREME)
