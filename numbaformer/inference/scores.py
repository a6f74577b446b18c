"""What a pass of the model says of each row's next token: all the logits, or only the likeliest few."""

from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.logits import log_softmax
from numbaformer.errors import InputError

MOST_ON_DEVICE = 64  # candidates. The kernel's work grows with the count; past this, the host is quicker
_LOGITS_AT_ONCE = 1 << 16  # they and their exponentials stay in L2

Float = TypeVar("Float", bound=np.floating[Any])


class Candidates(NamedTuple):
    """Each row's likeliest next tokens, best first and the lower id on a tie."""

    ids: NDArray[np.integer[Any]]  # [rows, count]
    log_probs: NDArray[np.floating[Any]]  # [rows, count], normalised over the whole vocabulary

    def of(self, rows: slice) -> "Candidates":
        return Candidates(self.ids[rows], self.log_probs[rows])


class Scores(Protocol):
    """Most searches need only candidates, which spares them the copying of the logits from the device."""

    def candidates(self, count: int) -> Candidates:
        """The `count` likeliest next tokens of each row. `count` is at most the vocabulary's size."""

    def logits(self) -> NDArray[np.float32]:
        """`[rows, vocab_size]`, which the caller may change."""


def check_numbers(scores: NDArray[Any] | np.floating[Any]) -> None:
    if np.count_nonzero(np.isnan(scores)):  # which is quicker than `any` on a few
        raise InputError("the model's scores are not numbers: its weights are damaged or have diverged")


def _log_probs_of(logits: NDArray[Float], ids: NDArray[np.int64]) -> NDArray[Float]:
    """The log-probabilities of each row's `ids`."""
    found = np.empty(ids.shape, logits.dtype)
    at_once = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    for start in range(0, len(ids), at_once):
        rows = slice(start, start + at_once)
        found[rows] = np.take_along_axis(log_softmax(logits[rows]), ids[rows], axis=1)
    return found


def top_k(logits: NDArray[Float], count: int) -> NDArray[np.int64]:
    """The ids of each row's `count` highest logits, best first and the lower id on a tie."""
    if np.isnan(logits.max()):  # as on the device, there are ids all the same
        logits = np.where(np.isnan(logits), -np.inf, logits)
    if count == 1:
        return np.asarray(logits.argmax(1)[:, None])
    # A partition alone would choose arbitrarily among ties for the last place.
    rows, columns = np.nonzero(logits >= np.partition(logits, -count, axis=1)[:, -count, None])
    ordered = columns[np.lexsort((-logits[rows, columns], rows))]
    starts = np.searchsorted(rows, np.arange(len(logits)))
    return np.asarray(ordered[starts[:, None] + np.arange(count)])


def best_candidates(logits: NDArray[Float], count: int) -> Candidates:
    ids = top_k(logits, count)
    return Candidates(ids, _log_probs_of(logits, ids))
