"""Grouping sequences of similar length into batches."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def batch_by_length(
    lengths: Sequence[int] | NDArray[np.int64],
    *,
    tokens: int | None = None,
    rows: int | None = None,
    generator: np.random.Generator | None = None,
) -> list[NDArray[np.int64]]:
    """Every index once, in batches of at most `tokens` tokens and at most `rows` sequences.

    A sequence that is longer than `tokens` gets a batch to itself. Without a generator the shortest come
    first. With one, sequences of equal length are dealt at random and the batches are shuffled; how many
    batches there are does not depend on it.
    """
    sizes = np.asarray(lengths, np.int64)
    order = np.arange(len(sizes)) if generator is None else generator.permutation(len(sizes))
    order = order[np.argsort(sizes[order], kind="stable")]
    before = np.concatenate([[0], sizes[order].cumsum()])  # tokens ahead of each place in the order
    batches, start = [], 0
    while start < len(order):
        stop = (
            len(order)
            if tokens is None
            else int(np.searchsorted(before, before[start] + tokens, "right")) - 1
        )
        stop = max(start + 1, stop if rows is None else min(stop, start + rows))
        batches.append(order[start:stop])
        start = stop
    return batches if generator is None else [batches[i] for i in generator.permutation(len(batches))]
