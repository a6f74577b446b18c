"""The loss of choosing a position in each sequence, such as where an answer starts or ends."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.layout import Integers, Layout, ranges
from numbaformer.core.loss import Loss, Term
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import ADD, MULTIPLY
from numbaformer.ops.common import EXCLUDED, check_flags, compute, gather_rows


@op
def position_cross_entropy(
    logits: Tensor, targets: ArrayLike, allowed: ArrayLike | None = None, *, total: int | None = None
) -> Loss:
    """The mean cross-entropy of a softmax down each column of each sequence's `[length, columns]` logits.

    `targets` is `[sequences, columns]`: the right position for each. `allowed` has a boolean for each token
    of the batch, and only those tokens compete. In gradient accumulation, `total` counts all the targets.
    """
    backend, layout, columns, gradient = logits.run.backend, logits.layout, logits.width, logits.gradient
    is_allowed = np.ones(layout.tokens, bool) if allowed is None else check_flags(allowed, logits)
    positions = _checked(targets, layout, columns, is_allowed).ravel()

    # The logits are laid out as a padded table, with a row for each softmax, for the usual loss kernel.
    longest = int(layout.lengths.max())
    sequences = np.repeat(np.arange(len(layout)), layout.lengths)
    table_rows = sequences[:, None] * columns + np.arange(columns)
    cells = (table_rows * longest + ranges(0, layout.lengths)[:, None]).ravel()  # where each logit goes
    sources = np.full(len(positions) * longest, -1)  # which logit each cell gets, if any
    sources[cells] = np.where(is_allowed.repeat(columns), np.arange(len(cells)), -1)

    shape = len(positions), longest
    flat = backend.reshape(logits.data, (len(cells), 1))
    table = backend.reshape(gather_rows(backend, flat, sources), shape)
    mask = backend.upload((sources < 0).reshape(shape) * np.float32(EXCLUDED))
    table = compute(backend, ADD, table, mask)
    losses = backend.empty(positions.shape, np.float32)
    share = 1 / max(1, len(positions) if total is None else total)
    backend.softmax_loss(table, backend.stage(positions.astype(np.int32)), 0.0, share, losses, True)

    def backward(factor: float) -> None:
        slopes = backend.reshape(table, (len(sources), 1))  # the kernel has left the gradient there
        dlogits = backend.reshape(gather_rows(backend, slopes, cells), (layout.tokens, columns))
        gradient.add(backend, compute(backend, MULTIPLY, dlogits, factor))

    return Loss({Term(logits.run, [(losses, share)], backward): 1.0})


def _checked(targets: ArrayLike, layout: Layout, columns: int, is_allowed: NDArray[np.bool_]) -> Integers:
    wanted = f"targets must be whole numbers of shape {len(layout), columns}"
    try:
        positions = np.asarray(targets)
    except ValueError:
        raise InputError(f"{wanted}, but their rows differ in length") from None
    if positions.shape != (len(layout), columns) or positions.dtype.kind not in "iu" or not positions.size:
        raise InputError(f"{wanted}, not {positions.dtype} {positions.shape}")
    for sequence, (start, length) in enumerate(zip(layout.starts, layout.lengths, strict=True)):
        for position in positions[sequence].tolist():
            if not 0 <= position < length:
                raise InputError(f"sequence {sequence} has {length} tokens, so no position {position}")
            if not is_allowed[start + position]:
                raise InputError(f"sequence {sequence} has the target {position}, which is not allowed")
    return positions
