"""Losses with a target for each element: yes or no, a probability, or a number."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.loss import Loss, Term
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import ADD, EXP, LOG, MULTIPLY, RELU, SIGMOID, SUBTRACT, Buffer, Epilogue
from numbaformer.ops.common import compute, reduce_rows

_ROUNDING = 0.01  # of a distribution's sum, which may have been stored in 16 bits


@op
def binary_cross_entropy(logits: Tensor, targets: ArrayLike, *, total: int | None = None) -> Loss:
    """-t · log p - (1 - t) · log(1 - p), with p = sigmoid(logit), summed in each row and averaged over rows.

    `targets` has the shape of `logits`. In gradient accumulation, `total` is the count of all the rows.
    """
    backend, x = logits.run.backend, logits.data
    wanted = backend.upload(_checked(logits, targets, are_probabilities=True))
    # max(x, 0) - x · t + log(1 + exp(-|x|)), in which nothing overflows.
    positive = backend.empty(x.shape)
    backend.elementwise(x, positive, Epilogue(RELU))
    minus_size = compute(backend, SUBTRACT, x, compute(backend, MULTIPLY, positive, 2.0))
    rest = compute(backend, LOG, compute(backend, ADD, compute(backend, EXP, minus_size), 1.0))
    linear = compute(backend, SUBTRACT, positive, compute(backend, MULTIPLY, x, wanted))
    slopes = compute(backend, SUBTRACT, compute(backend, SIGMOID, x), wanted)
    return _mean_over_rows(logits, compute(backend, ADD, linear, rest), slopes, total)


@op
def soft_cross_entropy(logits: Tensor, targets: ArrayLike, *, total: int | None = None) -> Loss:
    """-Σ t · log softmax(logits) in each row, averaged over rows, or over `total` of them.

    Each row of `targets` is a distribution, such as a teacher's. For a temperature, divide the logits by it.
    """
    backend, x = logits.run.backend, logits.data
    values = _checked(logits, targets, are_probabilities=True)
    sums = values.sum(1, keepdims=True)
    is_off = abs(sums[:, 0] - 1) > _ROUNDING
    if is_off.any():
        row = is_off.argmax()
        raise InputError(f"the targets in row {row} add up to {sums[row, 0]:g}, but must add up to 1")
    wanted = backend.upload(values / sums)

    shifted = compute(backend, SUBTRACT, x, reduce_rows(backend, x, is_maximum=True))
    log_total = compute(backend, LOG, reduce_rows(backend, compute(backend, EXP, shifted)))
    log_probs = compute(backend, SUBTRACT, shifted, log_total)
    losses = compute(backend, MULTIPLY, compute(backend, MULTIPLY, log_probs, wanted), -1.0)
    slopes = compute(backend, SUBTRACT, compute(backend, EXP, log_probs), wanted)
    return _mean_over_rows(logits, losses, slopes, total)


@op
def squared_error(x: Tensor, targets: ArrayLike, *, total: int | None = None) -> Loss:
    """(x - target)², summed in each row and averaged over rows, or over `total` of them."""
    backend = x.run.backend
    errors = compute(backend, SUBTRACT, x.data, backend.upload(_checked(x, targets)))
    losses, slopes = compute(backend, MULTIPLY, errors, errors), compute(backend, MULTIPLY, errors, 2.0)
    return _mean_over_rows(x, losses, slopes, total)


def _checked(x: Tensor, targets: ArrayLike, are_probabilities: bool = False) -> NDArray[np.float32]:
    try:
        values = np.asarray(targets, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"targets must be numbers: {error}") from None
    if values.shape != x.shape:
        raise InputError(f"outputs of shape {x.shape} need targets of that shape, not {values.shape}")
    is_valid = (values >= 0) & (values <= 1) if are_probabilities else np.isfinite(values)
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        wanted = "from 0 to 1" if are_probabilities else "finite"
        raise InputError(f"a target in row {row} is {values[row, column]}, but must be {wanted}")
    return values


def _mean_over_rows(x: Tensor, losses: Buffer, slopes: Buffer, total: int | None) -> Loss:
    backend, x_gradient = x.run.backend, x.gradient
    share = 1 / max(1, x.layout.tokens if total is None else total)

    def backward(factor: float) -> None:
        x_gradient.add(backend, compute(backend, MULTIPLY, slopes, factor * share))

    return Loss({Term(x.run, [(losses, share)], backward): 1.0})
