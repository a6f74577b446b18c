"""Greedy search, sampling and beam search, in NumPy, over any `Engine`.

A sequence's result depends on that sequence alone, never on the rest of its batch, and a sequence
that has finished leaves the batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError
from numbaformer.inference.constraints import NONE, ConstrainedRows, Constraints
from numbaformer.inference.full_beams import search_full_beams
from numbaformer.inference.sampling import draw_sorted, draw_unsorted, exponentials
from numbaformer.inference.sampling_parameters import GREEDY, SamplingParameters

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Integers: TypeAlias = NDArray[np.int64]
Totals: TypeAlias = NDArray[np.float64]  # of log-probabilities

End: TypeAlias = int | Sequence[int] | None  # the token, or any of the tokens, that ends a text
Stop: TypeAlias = Callable[[int, list[int]], bool]  # whether a sequence ends with these new tokens

_NOT_NUMBERS = "the model's scores are not numbers: its weights are damaged or have diverged"
_EXTREME_PENALTY = 1e12  # one beyond this, or its inverse, chooses as this does, and could overflow float32


class Candidates(NamedTuple):
    """Each row's likeliest next tokens, best first and the lower id on a tie."""

    ids: NDArray[np.integer[Any]]  # [rows, count]
    log_probs: NDArray[np.floating[Any]]  # [rows, count], normalised over the whole vocabulary


class Rows(Protocol):
    """Sequences that are being written, with their KV cache."""

    def candidates(self, count: int) -> Candidates:
        """The `count` likeliest next tokens of each row. `count` is at most the vocabulary's size."""

    def logits(self) -> NDArray[np.float32]:
        """`[rows, vocab_size]`, which the caller may change."""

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
        self,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: SamplingParameters,
    ) -> Rows:
        """One row for each prefix, none of them empty. `advance` will be called fewer than `steps` times,
        as the strategy says.

        For a translator each prefix is the start token, and `sources` goes to the encoder.
        For a language model each prefix is a prompt, and `sources` is None.
        """


class Generation(NamedTuple):
    """How a task's greedy search starts and stops, for a graph that holds the search itself."""

    start: int | None  # a translator's first token
    ends: tuple[int, ...]  # any of these ends a text
    length_ratio: int  # the default limit is length_ratio · the tokens given + spare_tokens
    spare_tokens: int
    max_length: int
    constraints: Constraints = NONE
    strategy: SamplingParameters = GREEDY  # with its least length, n-gram blocking and repetition penalty


class Hypothesis(NamedTuple):
    """What was written after one prefix."""

    tokens: list[int]  # without the end token
    log_prob: float  # of the tokens, and of the end token if there was one
    ended: bool  # by an end token
    stopped: bool = False  # by `stop`. If neither, the limit cut it short


def generate(
    engine: Engine,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    limits: int | Sequence[int],
    end: End,
    strategy: SamplingParameters = GREEDY,
    keys: Sequence[int] | None = None,
    stop: Stop | None = None,
    constraints: Constraints = NONE,
) -> list[Hypothesis]:
    """Continue each prefix until the token `end`, or for at most its limit of tokens, `end` included.

    When sampling, a sequence's random numbers come from the seed and its key, by default its index.
    """
    count = len(prefixes)
    for name, values in (("sources", sources), ("keys", keys), ("limits", limits)):
        if values is not None and not isinstance(values, int | np.integer) and len(values) != count:
            raise InputError(f"there are {count} prefixes but {len(values)} {name}")
    if count == 0:
        return []
    search = replace(_begin(engine, prefixes, sources, limits, end, strategy, constraints), stop=stop)
    if strategy.beams > 1:
        return search_full_beams(search) if strategy.early_stopping else search.with_beams()
    return search.token_by_token(range(count) if keys is None else keys)


def tokens_of(
    engine: Engine,
    prefix: Tokens,
    limit: int,
    end: End,
    strategy: SamplingParameters,
    key: int,
    constraints: Constraints,
) -> Iterator[int]:
    """The tokens that `generate` gives a language model's prompt, and any end token, each as it is chosen.

    The rows advance only when the next token is asked for.
    """
    if strategy.beams > 1:
        raise InputError("beam search cannot stream: it knows its first token only at the end")
    search = _begin(engine, [prefix], None, limit, end, strategy, constraints)
    return (int(tokens[0]) for _, tokens, _ in search.steps([key], [[]]))


def _begin(
    engine: Engine,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None,
    limits: int | Sequence[int],
    end: End,
    strategy: SamplingParameters,
    constraints: Constraints,
) -> "Search":
    each_limit = np.broadcast_to(np.asarray(limits, np.int64), len(prefixes))
    if each_limit.min() < 1:
        raise InputError(f"the limit on new tokens must be at least 1, not {each_limit.min()}")
    if any(len(prefix) == 0 for prefix in prefixes):
        raise InputError("a prompt needs at least one token")
    rows = engine.start(prefixes, sources, int(each_limit.max()), strategy)
    if sources is None and max(map(len, prefixes)) + each_limit.max() > engine.max_length:
        rows = _Sliding(engine, strategy, rows, [list(prefix) for prefix in prefixes])
    rows = with_rules(rows, prefixes, each_limit, engine.vocab_size, strategy, constraints)
    ends = np.array([] if end is None else end, np.int64).reshape(-1)
    return Search(rows, engine.vocab_size, each_limit, ends, strategy)


def with_rules(
    rows: Rows,
    prefixes: Sequence[Tokens],
    limits: Integers,
    vocab_size: int,
    strategy: SamplingParameters,
    constraints: Constraints,
) -> Rows:
    """The same rows, with repeated tokens penalised, and banned and forced ones obeyed."""
    if strategy.repetition_penalty != 1:
        seen = np.zeros((len(prefixes), vocab_size), bool)
        for own, prefix in zip(seen, prefixes, strict=True):
            own[prefix] = True
        rows = _Penalised(rows, seen, strategy)
    if constraints[:-1] != NONE[:-1] or strategy.no_repeat_ngram_size:
        constraints.check(vocab_size)
        texts = [list(map(int, prefix)) for prefix in prefixes]
        rows = ConstrainedRows(rows, constraints, strategy.no_repeat_ngram_size, texts, limits, vocab_size)
    return rows


@dataclass
class _Penalised:
    """Rows with a repetition penalty. As in transformers, beam search applies it to log-probabilities."""

    rows: Rows
    seen: NDArray[np.bool_]  # [rows, vocab_size]
    strategy: SamplingParameters

    def candidates(self, count: int) -> Candidates:
        scores = self.logits()
        found = best_candidates(scores, count)
        return (
            found
            if self.strategy.beams == 1
            else Candidates(found.ids, np.take_along_axis(scores, found.ids, 1))
        )

    def logits(self) -> NDArray[np.float32]:
        logits = self.rows.logits()
        penalty = min(max(self.strategy.repetition_penalty, 1 / _EXTREME_PENALTY), _EXTREME_PENALTY)
        if self.strategy.beams > 1:
            logits -= logits.max(1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        repeated = logits[self.seen]
        logits[self.seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        return logits

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self.seen = self.seen[parents]
        self.seen[np.arange(len(tokens)), tokens] = True
        self.rows.advance(parents, tokens)


@dataclass
class _Sliding:
    """A language model's rows past its context: one that outgrows it goes on from its newer half."""

    engine: Engine
    strategy: SamplingParameters
    rows: Rows
    contexts: list[list[int]]

    def candidates(self, count: int) -> Candidates:
        return self.rows.candidates(count)

    def logits(self) -> NDArray[np.float32]:
        return self.rows.logits()

    def advance(self, parents: Integers, tokens: Integers) -> None:
        limit = self.engine.max_length
        grown = [[*self.contexts[row], token] for row, token in zip(parents, tokens.tolist(), strict=True)]
        self.contexts = [ids if len(ids) <= limit else ids[-max(1, limit // 2) :] for ids in grown]
        if max(map(len, grown)) > limit:
            self.rows = self.engine.start(
                self.contexts, None, limit, SamplingParameters(speculate=self.strategy.may_speculate)
            )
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
class Search:
    rows: Rows
    vocab_size: int
    limits: Integers
    ends: Integers
    strategy: SamplingParameters
    stop: Stop | None = None

    def stopped(self, owners: Integers, written: Iterable[list[int]]) -> NDArray[np.bool_]:
        if self.stop is None:
            return np.zeros(len(owners), bool)
        return np.array(list(map(self.stop, owners.tolist(), written)), bool)

    def is_end(self, tokens: Integers) -> NDArray[np.bool_]:
        return np.asarray((tokens[..., None] == self.ends).any(-1))

    def candidates(self, count: int, length: int) -> tuple[Integers, Totals]:
        """Candidates for the `length`-th new token, without the end token while it is too early."""
        too_early = len(self.ends) if length <= self.strategy.min_new_tokens else 0
        found = self.rows.candidates(min(count + too_early, self.vocab_size))
        ids, log_probs = found.ids.astype(np.int64), found.log_probs.astype(np.float64)
        if np.isnan(log_probs).any():
            raise InputError(_NOT_NUMBERS)
        width = max(ids.shape[1] - too_early, 1)
        if too_early and (ends := self.is_end(ids)).any():
            kept = np.argsort(ends, axis=1, kind="stable")
            ids, log_probs = np.take_along_axis(ids, kept, 1), np.take_along_axis(log_probs, kept, 1)
        return ids[:, :width], log_probs[:, :width]

    def token_by_token(self, keys: Sequence[int]) -> list[Hypothesis]:
        written: list[list[int]] = [[] for _ in keys]
        totals = np.zeros(len(keys))
        for owners, _, log_probs in self.steps(keys, written):
            totals[owners] += log_probs
        return [self.hypothesis(owner, written[owner], total) for owner, total in enumerate(totals)]

    def steps(
        self, keys: Sequence[int], written: list[list[int]]
    ) -> Iterator[tuple[Integers, Integers, Totals]]:
        """Greedy search or sampling. Each step gives the unfinished sequences, their tokens and log-probs."""
        strategy, count = self.strategy, len(self.limits)
        sampling = strategy.temperature > 0
        generators = [np.random.default_rng([strategy.seed, key]) for key in keys] if sampling else []
        owners = np.arange(count)  # the sequence of each row
        for length in range(1, int(self.limits.max()) + 1):
            uniform = np.array([generators[i].random() for i in owners]) if sampling else np.zeros(0)
            if sampling and strategy.top_k is None:
                tokens, log_probs = self.sample(length, uniform)
            else:
                ids, ranked = self.candidates(strategy.top_k or 1, length)
                chosen = (
                    (np.arange(len(owners)), draw_sorted(ranked, strategy, uniform))
                    if sampling
                    else (slice(None), 0)
                )
                tokens, log_probs = ids[chosen], ranked[chosen]
            for owner, token in zip(owners.tolist(), tokens.tolist(), strict=True):
                written[owner].append(token)
            yield owners, tokens, log_probs
            ended = self.is_end(tokens) | self.stopped(owners, (written[owner] for owner in owners))
            (alive,) = (~ended & (length < self.limits[owners])).nonzero()
            if len(alive) == 0:
                break
            self.rows.advance(alive, tokens[alive])
            owners = owners[alive]

    def sample(self, length: int, uniform: Totals) -> tuple[Integers, Totals]:
        """A token of the whole vocabulary for each row, and its log-probability."""
        tokens, log_probs = np.zeros(len(uniform), np.int64), np.zeros(len(uniform))
        for row, logits in enumerate(self.rows.logits()):
            if not math.isfinite(highest := logits.max()):
                raise InputError(_NOT_NUMBERS)
            logits -= highest
            total = float(exponentials(logits).sum())
            log_total, is_early = math.log(total), length <= self.strategy.min_new_tokens
            if is_early and len(banned := self.ends[self.ends < len(logits)]) < len(logits):
                logits[banned] = -np.inf
                if highest := logits.max():
                    logits, log_total = logits - highest, log_total - highest
            if is_early or self.strategy.temperature != 1:
                total = float(exponentials(logits, self.strategy.temperature).sum())
            tokens[row] = draw_unsorted(logits, total, self.strategy, uniform[row])
            log_probs[row] = logits[tokens[row]] - log_total
        return tokens, log_probs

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

            finished = self.is_end(tokens) | (length >= self.limits[owners])
            finished |= self.stopped(owners, (row.tolist() for row in written))
            for row in np.flatnonzero(finished):
                owner, score = owners[row], self.strategy.beam_score(totals[row], length)
                widths[owner] -= 1
                if score > best[owner]:
                    best[owner] = score
                    winners[owner] = self.hypothesis(owner, written[row].tolist(), totals[row])

            # A log-probability can only fall, so a row's best score is at the length that the penalty
            # favours.
            favoured = self.limits[owners] if penalty > 0 else length + 1
            is_promising = self.strategy.beam_score(totals, favoured) > best[owners]
            alive = np.flatnonzero(~finished & is_promising)
            if len(alive) == 0:
                break
            self.rows.advance(parents[alive], tokens[alive])
            owners, totals, written = owners[alive], totals[alive], written[alive]
        return winners

    def continuations(
        self, owners: Integers, totals: Totals, widths: Integers, length: int
    ) -> tuple[Integers, Integers, Totals]:
        """The parent, token and total of each sequence's best few. Rows go by owner, and then best first."""
        beams, most = self.strategy.beams, max(self.strategy.beams, int(widths.max()))
        live, starts, places = np.unique(owners, return_index=True, return_inverse=True)
        ranks, widths = np.arange(len(owners)) - starts[places], widths[live]
        tokens, log_probs = self.candidates(most, length)
        table = np.full((len(live), beams, most), -np.inf)
        table[places, ranks, : tokens.shape[1]] = totals[:, None] + log_probs
        flat = table.reshape(len(live), -1)
        order = np.argsort(-flat, kind="stable")[:, :most]
        best = np.take_along_axis(flat, order, 1)
        kept = (np.arange(most) < widths[:, None]) & (best > -np.inf)
        parents = (starts[:, None] + order // most)[kept]
        return parents, tokens[parents, order[kept] % most], best[kept]

    def hypothesis(self, owner: int, tokens: list[int], total: float) -> Hypothesis:
        """The token that brings a `stop` is kept, since text may come before that within it."""
        if tokens[-1] in self.ends:
            return Hypothesis(tokens[:-1], float(total), True)
        return Hypothesis(tokens, float(total), False, self.stop is not None and self.stop(owner, tokens))
