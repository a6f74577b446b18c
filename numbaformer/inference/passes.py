"""Whole sequences through a model, in batches of like lengths: an encoder's outputs, and likelihoods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Sequences
from numbaformer.core.logits import log_softmax
from numbaformer.data.batching import batch_by_length
from numbaformer.errors import InputError
from numbaformer.inference.scope import Scope
from numbaformer.models.base import IGNORE_INDEX

Floats = NDArray[np.float32]
Result = TypeVar("Result")

_TOKENS_AT_ONCE = 2048  # for an encoder: enough to fill the kernels, and few enough to stay in the cache


class Forward(Protocol):
    """A model that reads whole sequences, run natively or by ONNX Runtime."""

    def batch_scale(self, tokens: int) -> int:
        """How many times larger it should make a batch that has this many tokens on a processor."""

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> Floats:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""

    def logits_in_scope(self, sequences: Sequences, scope: Scope) -> Floats:
        """A classifier's row for each sequence, and in one more column how far in its scope that is."""

    def embeddings(self, sequences: Sequences) -> Floats:
        """The encoder's row for each token of the whole batch."""


class Likelihood(NamedTuple):
    """Of some targets, summed over them."""

    loss: float  # the negative log-likelihood
    right: int  # how many were the model's likeliest token
    targets: int


def encoder_pass(
    engine: Forward, sequences: Sequence[Any], run: Callable[[list[int], list[Any]], Iterable[Result]]
) -> list[Result]:
    """A result for each sequence, in order. `run(indices, batch)` gives those of one batch."""
    if len(sequences) == 1:
        return list(run([0], list(sequences)))
    results: dict[int, Result] = {}
    for indices, batch in in_batches(sequences, _TOKENS_AT_ONCE * engine.batch_scale(_TOKENS_AT_ONCE)):
        results.update(zip(indices, run(indices, batch), strict=True))
    return [results[index] for index in range(len(sequences))]


def sequences_at_once(engine: Forward, length: int) -> int:
    """How many of this length `encoder_pass` puts in a batch."""
    return max(1, _TOKENS_AT_ONCE * engine.batch_scale(_TOKENS_AT_ONCE) // length)


def sequence_logits(engine: Forward, sequences: Sequence[Any]) -> Floats:
    """`[sequences, outputs]`, from a head that gives one row for each sequence."""
    return np.array(encoder_pass(engine, sequences, lambda _, batch: finite(engine.logits(batch))))


def by_sequence(rows: NDArray[Any], lengths: Sequence[int]) -> list[NDArray[Any]]:
    """A batch's rows, cut where each of its sequences ends."""
    return [rows[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def likelihood(
    engine: Forward, sequences: Sequence[Any], targets: Sequence[Any], tokens: int, causal: bool = False
) -> Likelihood:
    """Each token has a target, or `IGNORE_INDEX`. The logits of about `tokens` are held at once.

    In a `causal` model a token's target is predicted at the token before it, so the first has none.
    """
    loss, right, count = 0.0, 0, 0
    for indices, batch in in_batches(sequences, tokens):
        wanted = [targets[index] for index in indices]
        if causal:
            batch = [ids[:-1] for ids in batch]
            wanted = [ids[1:] for ids in wanted]
        answers = np.concatenate(wanted)
        is_scored = answers != IGNORE_INDEX
        answers = answers[is_scored]
        log_probs = log_probabilities(engine.logits(batch, None if is_scored.all() else is_scored))
        loss -= float(log_probs[np.arange(len(answers)), answers].sum(dtype=np.float64))
        right += int((log_probs.argmax(1) == answers).sum())
        count += len(answers)
    return Likelihood(loss, right, count)


def in_batches(sequences: Sequence[Any], tokens: int) -> Iterator[tuple[list[int], list[Any]]]:
    """Sequences of like lengths, with their indices."""
    for batch in batch_by_length([len(ids) for ids in sequences], tokens=tokens):
        yield batch.tolist(), [sequences[i] for i in batch]


def log_probabilities(logits: Floats) -> Floats:
    """The log-softmax of a model's logits, which must be numbers."""
    finite(logits.max(1))
    return log_softmax(logits)


def finite(outputs: Floats, noun: str = "scores") -> Floats:
    if not np.isfinite(outputs).all():
        raise InputError(f"the model's {noun} are not numbers: its weights are damaged or have diverged")
    return outputs
