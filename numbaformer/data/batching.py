"""Grouping sequences into batches: at random to train on, and by length to decode."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def batch_by_length(
    lengths: Sequence[int] | NDArray[np.int64], *, tokens: int | None = None, rows: int | None = None
) -> list[NDArray[np.int64]]:
    """Every index once, in batches of at most `tokens` tokens and at most `rows` sequences.

    A sequence that is longer than `tokens` gets a batch to itself. The shortest come first.
    """
    sizes = np.asarray(lengths, np.int64)
    order = np.argsort(sizes, kind="stable")
    before = np.concatenate([[0], sizes[order].cumsum()])  # tokens ahead of each place in the order
    batches, start = [], 0
    while start < len(order):
        stop = len(order) if rows is None else start + rows
        if tokens is not None:
            stop = min(stop, int(np.searchsorted(before, before[start] + tokens, "right")) - 1)
        stop = max(start + 1, stop)
        batches.append(order[start:stop])
        start = stop
    return batches


def batch_at_random(
    lengths: NDArray[np.int64],
    generator: np.random.Generator,
    *,
    tokens: int | None = None,
    rows: int | None = None,
) -> list[NDArray[np.int64]]:
    """Every index once, in batches of `rows` sequences or else of `tokens` tokens, give or take a sequence.

    No batch is padded, so mixing lengths costs nothing, and it gives truer gradients than sorting by length.
    How many batches there are does not depend on the generator, and none is empty.
    """
    order = generator.permutation(len(lengths))
    if tokens is None:
        return np.split(order, range(rows or len(order), len(order), rows or len(order)))
    ends = np.asarray(lengths[order], np.int64)  # worked on in place, since a corpus may have many millions
    np.minimum(ends, tokens, out=ends).cumsum(out=ends)  # a very long sequence counts as one batch
    count = max(1, -(-int(ends[-1]) // tokens))
    ordinals = np.arange(1, count)
    cuts = np.searchsorted(ends, ends[-1] * ordinals // count, "right")
    return np.split(order, np.maximum.accumulate((cuts - ordinals).clip(0, len(order) - count)) + ordinals)
