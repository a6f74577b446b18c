"""Greedy search, sampling and beam search, in NumPy, over any `Engine`.

A sequence's result depends on that sequence alone, never on the rest of its batch, and a sequence
that has finished leaves the batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Integers: TypeAlias = NDArray[np.int64]
Totals: TypeAlias = NDArray[np.float64]  # of log-probabilities

MOST_BEAMS = 1000
_ROWS_A_TURN = 256  # of beams that are scored together: fewer would not repay reading the weights


class Candidates(NamedTuple):
    """Each row's likeliest next tokens, best first and the lower id on a tie."""

    ids: NDArray[np.integer[Any]]  # [rows, count]
    log_probs: NDArray[np.floating[Any]]  # [rows, count], normalised over the whole vocabulary


class Rows(Protocol):
    """Sequences that are being written, with their key-value cache."""

    def candidates(self, count: int, among: Integers | None = None) -> Candidates:
        """The `count` likeliest next tokens of each row, or of one or more given in ascending order.

        `count` is at most the vocabulary's size.
        """

    def advance(self, parents: Integers, tokens: Integers) -> None:
        """Make row i the old row `parents[i]` followed by `tokens[i]`.

        Old rows may be repeated, reordered or left out. At least one row remains.
        """


class Engine(Protocol):
    """A model that writes tokens, run natively or by ONNX Runtime."""

    @property
    def vocab_size(self) -> int:
        """How many ids there are."""

    @property
    def max_length(self) -> int:
        """How many positions there are."""

    def start(
        self, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None, steps: int, beams: int = 1
    ) -> Rows:
        """One row for each prefix, none of them empty. `advance` will be called fewer than `steps` times,
        with at most `beams` rows for each.

        For a translator each prefix is the start token, and `sources` goes to the encoder.
        For a language model each prefix is a prompt, and `sources` is None.
        """


class Generation(NamedTuple):
    """How a task's greedy search starts and stops, for a graph that holds the search itself."""

    start: int | None  # a translator's first token
    end: int | None
    length_ratio: int  # by default it writes this many tokens for each that it is given,
    spare_tokens: int  # and these besides
    max_length: int


class Hypothesis(NamedTuple):
    """What was written after one prefix."""

    tokens: list[int]  # without the end token
    log_prob: float  # of the tokens, and of the end token if there was one
    ended: bool  # False if the limit cut it short


@dataclass(frozen=True)
class Strategy:
    """How the next token is chosen: greedily by default, by sampling when `temperature` is above 0.

    With several `beams`, the winner has the highest `log_prob / length ** length_penalty`, where the
    length counts the new tokens and the end token. Sampling divides the logits by `temperature`, keeps
    the `top_k` likeliest tokens, and of those the fewest whose share reaches `top_p`.
    """

    beams: int = 1
    length_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_new_tokens: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "beams": (
                _is_whole(self.beams, 1) and self.beams <= MOST_BEAMS,
                f"a whole number from 1 to {MOST_BEAMS:,}",
            ),
            "length_penalty": (math.isfinite(self.length_penalty), "a finite number"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (self.top_k is None or _is_whole(self.top_k, 1), "a whole number of at least 1"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_new_tokens": (_is_whole(self.min_new_tokens, 0), "a whole number, 0 or more"),
            "seed": (_is_whole(self.seed, 0), "a whole number, 0 or more"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.temperature > 0 and self.beams > 1:
            raise InputError("beam search does not sample: give beams or a temperature, not both")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise InputError("top_k and top_p apply to sampling: give a temperature above 0 as well")

    def checked_limit(self, max_new_tokens: int | None) -> int | None:
        if max_new_tokens is not None and not _is_whole(max_new_tokens, max(1, self.min_new_tokens)):
            raise InputError(f"max_new_tokens must be at least 1 and min_new_tokens, not {max_new_tokens}")
        return max_new_tokens


def generate(
    engine: Engine,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    limits: int | Sequence[int],
    end: int | None,
    strategy: Strategy | None = None,
    keys: Sequence[int] | None = None,
) -> list[Hypothesis]:
    """Continue each prefix until the token `end`, or for at most its limit of tokens, `end` included.

    When sampling, a sequence's random numbers come from the seed and its key, by default its index.
    """
    strategy = strategy or Strategy()
    count = len(prefixes)
    for name, values in (("sources", sources), ("keys", keys), ("limits", limits)):
        if values is not None and not isinstance(values, int | np.integer) and len(values) != count:
            raise InputError(f"there are {count} prefixes but {len(values)} {name}")
    if count == 0:
        return []
    search = _begin(engine, prefixes, sources, limits, end, strategy)
    if strategy.beams > 1:
        return search.with_beams()
    return search.token_by_token(range(count) if keys is None else keys)


def stream(
    engine: Engine, prefix: Tokens, *, limit: int, end: int | None, strategy: Strategy, key: int = 0
) -> Iterator[int]:
    """The tokens that `generate` gives a language model's prompt, each as soon as it is chosen."""
    if strategy.beams > 1:
        raise InputError("beam search cannot stream: it knows its first token only at the end")
    steps = _begin(engine, [prefix], None, limit, end, strategy).steps([key])
    return (int(tokens[0]) for _, tokens, _ in steps if tokens[0] != end)


def _begin(
    engine: Engine,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None,
    limits: int | Sequence[int],
    end: int | None,
    strategy: Strategy,
) -> "_Search":
    each_limit = np.broadcast_to(np.asarray(limits, np.int64), len(prefixes))
    if each_limit.min() < 1:
        raise InputError(f"the limit on new tokens must be at least 1, not {each_limit.min()}")
    if any(len(prefix) == 0 for prefix in prefixes):
        raise InputError("a prompt needs at least one token")
    rows = engine.start(prefixes, sources, int(each_limit.max()), strategy.beams)
    if sources is None and max(map(len, prefixes)) + each_limit.max() > engine.max_length:
        rows = _Sliding(engine, rows, [list(prefix) for prefix in prefixes])
    return _Search(rows, engine.vocab_size, each_limit, -1 if end is None else end, strategy)


@dataclass
class _Sliding:
    """A language model's rows past its context: one that outgrows it goes on from its newer half."""

    engine: Engine
    rows: Rows
    contexts: list[list[int]]

    def candidates(self, count: int, among: Integers | None = None) -> Candidates:
        return self.rows.candidates(count, among)

    def advance(self, parents: Integers, tokens: Integers) -> None:
        limit = self.engine.max_length
        grown = [[*self.contexts[row], token] for row, token in zip(parents, tokens.tolist(), strict=True)]
        self.contexts = [ids if len(ids) <= limit else ids[-max(1, limit // 2) :] for ids in grown]
        if max(map(len, grown)) > limit:
            self.rows = self.engine.start(self.contexts, None, limit)
        else:
            self.rows.advance(parents, tokens)


def best_candidates(logits: NDArray[np.floating[Any]], count: int) -> Candidates:
    """Each row's `count` highest logits, best first and the lower id on a tie, as log-probabilities."""
    highest = logits.max(1, keepdims=True)
    ranked = np.where(np.isnan(logits), -np.inf, logits) if np.isnan(highest).any() else logits
    if count == 1:
        ids = ranked.argmax(1)[:, None]
    else:
        # A partition alone would choose arbitrarily among ties for the last place.
        rows, columns = np.nonzero(ranked >= np.partition(ranked, -count, axis=1)[:, -count, None])
        ordered = columns[np.lexsort((-ranked[rows, columns], rows))]
        ids = ordered[np.searchsorted(rows, np.arange(len(ranked)))[:, None] + np.arange(count)]
    shifted = logits - highest
    chosen = np.take_along_axis(shifted, ids, axis=1)
    return Candidates(ids, chosen - np.log(np.exp(shifted, out=shifted).sum(1, keepdims=True)))


@dataclass
class _Search:
    rows: Rows
    vocab_size: int
    limits: Integers
    end: int
    strategy: Strategy

    def candidates(self, count: int, length: int, among: Integers | None = None) -> tuple[Integers, Totals]:
        """Candidates for the `length`-th new token, without the end token while it is too early."""
        too_early = self.end >= 0 and length <= self.strategy.min_new_tokens
        found = self.rows.candidates(min(count + too_early, self.vocab_size), among)
        ids, log_probs = found.ids.astype(np.int64), found.log_probs.astype(np.float64)
        if np.isnan(log_probs).any():
            raise InputError("the model's scores are not numbers: its weights are damaged or have diverged")
        width = max(ids.shape[1] - too_early, 1)
        if too_early and (ends := ids == self.end).any():
            kept = np.argsort(ends, axis=1, kind="stable")
            ids, log_probs = np.take_along_axis(ids, kept, 1), np.take_along_axis(log_probs, kept, 1)
        return ids[:, :width], log_probs[:, :width]

    def token_by_token(self, keys: Sequence[int]) -> list[Hypothesis]:
        written: list[list[int]] = [[] for _ in keys]
        totals = np.zeros(len(keys))
        for owners, tokens, log_probs in self.steps(keys):
            totals[owners] += log_probs
            for owner, token in zip(owners.tolist(), tokens.tolist(), strict=True):
                written[owner].append(token)
        return [self.hypothesis(tokens, total) for tokens, total in zip(written, totals, strict=True)]

    def steps(self, keys: Sequence[int]) -> Iterator[tuple[Integers, Integers, Totals]]:
        """Greedy search or sampling. Each step gives the unfinished sequences, their tokens and log-probs."""
        strategy, count = self.strategy, len(self.limits)
        sampling = strategy.temperature > 0
        generators = [np.random.default_rng([strategy.seed, key]) for key in keys] if sampling else []
        width = (strategy.top_k or self.vocab_size) if sampling else 1
        owners = np.arange(count)  # the sequence of each row
        for length in range(1, int(self.limits.max()) + 1):
            ids, log_probs = self.candidates(width, length)
            chosen: tuple[Any, Any] = slice(None), 0
            if sampling:
                uniform = np.array([generators[i].random() for i in owners])
                chosen = np.arange(len(owners)), _draw(log_probs, strategy, uniform)
            tokens = ids[chosen]
            yield owners, tokens, log_probs[chosen]
            (alive,) = ((tokens != self.end) & (length < self.limits[owners])).nonzero()
            if len(alive) == 0:
                break
            self.rows.advance(alive, tokens[alive])
            owners = owners[alive]

    def with_beams(self) -> list[Hypothesis]:
        """Each hypothesis that finishes narrows its sequence's beam by one.

        A row is given up early only when no continuation of it could beat the best finished one, so a
        beam that is wide enough gives the result of exhaustive search.
        """
        beams, penalty, count = self.strategy.beams, self.strategy.length_penalty, len(self.limits)
        winners = [Hypothesis([], -math.inf, False) for _ in range(count)]
        best = np.full(count, -np.inf)
        widths = np.full(count, beams)
        owners, totals, written = np.arange(count), np.zeros(count), np.zeros((count, 0), np.int64)
        for length in range(1, int(self.limits.max()) + 1):
            parents, tokens, totals = self.continuations(owners, totals, widths, length)
            owners = owners[parents]
            written = np.column_stack([written[parents], tokens])

            finished = (tokens == self.end) | (length >= self.limits[owners])
            for row in np.flatnonzero(finished):
                owner, score = owners[row], totals[row] / length**penalty
                widths[owner] -= 1
                if score > best[owner]:
                    best[owner], winners[owner] = score, self.hypothesis(written[row].tolist(), totals[row])

            # A total can only fall, so the most that a row can score is at the kindest length.
            kindest = self.limits[owners] if penalty > 0 else length + 1
            alive = np.flatnonzero(~finished & (totals / np.power(kindest, float(penalty)) > best[owners]))
            if len(alive) == 0:
                break
            self.rows.advance(parents[alive], tokens[alive])
            owners, totals, written = owners[alive], totals[alive], written[alive]
        return winners

    def continuations(
        self, owners: Integers, totals: Totals, widths: Integers, length: int
    ) -> tuple[Integers, Integers, Totals]:
        """The parent, token and total of each sequence's best few. Rows go by owner, and then best first.

        Better rows are scored first. A total can only fall, so a row that is already behind a full beam
        of their continuations is not scored at all.
        """
        beams = self.strategy.beams
        live, starts, places = np.unique(owners, return_index=True, return_inverse=True)
        ranks, widths = np.arange(len(owners)) - starts[places], widths[live]
        table, tokens = np.full((len(live), beams, beams), -np.inf), np.zeros((len(owners), beams), np.int64)
        flat, turns = table.reshape(len(live), -1), ranks // -(-_ROWS_A_TURN // len(live))
        for turn in range(turns.max() + 1):
            bars = np.sort(flat)[places, -widths[places]] if turn else -np.inf
            if len(rows := np.flatnonzero((turns == turn) & (totals > bars))):
                ids, log_probs = self.candidates(beams, length, rows)
                tokens[rows, : ids.shape[1]] = ids
                table[places[rows], ranks[rows], : ids.shape[1]] = totals[rows, None] + log_probs
        order = np.argsort(-flat, kind="stable")[:, :beams]
        best = np.take_along_axis(flat, order, 1)
        kept = (np.arange(beams) < widths[:, None]) & (best > -np.inf)
        parents = (starts[:, None] + order // beams)[kept]
        return parents, tokens[parents, order[kept] % beams], best[kept]

    def hypothesis(self, tokens: list[int], total: float) -> Hypothesis:
        ended = tokens[-1] == self.end
        return Hypothesis(tokens[:-1] if ended else tokens, float(total), ended)


def _draw(log_probs: NDArray[np.float64], strategy: Strategy, uniform: NDArray[np.float64]) -> Integers:
    """A column of each row, whose candidates are sorted, by inverting the cumulative distribution."""
    cumulative = np.exp((log_probs - log_probs[:, :1]) / strategy.temperature).cumsum(axis=1)
    last = (cumulative < strategy.top_p * cumulative[:, -1:]).sum(axis=1, keepdims=True)
    mass = np.take_along_axis(cumulative, last, axis=1)
    choices: Integers = (cumulative < uniform[:, None] * mass).sum(axis=1)
    return choices


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= least
