"""The linear probe: a head fitted to the frozen encoder's features, from which fine-tuning then starts.

A random head would send large, meaningless gradients into the encoder (Kumar and others, 2022).
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.data.batching import batch_by_length
from numbaformer.models import Encoder
from numbaformer.training.problem_types import Array, ProblemType

_TOKENS_AT_ONCE = 2048
_MOST_ITERATIONS, _MOST_MULTIPLY_ADDS = 200, 2e11  # for all of them, which bounds a fit to seconds
_REMEMBERED = 8  # steps, from which L-BFGS estimates the curvature


def read_out(model: Encoder, inputs: Sequence[Any], finish: Callable[[Tensor], Tensor]) -> list[Array]:
    """For each sequence, the rows that `finish` makes of the encoder's output: one, or one a token."""
    found: dict[int, Array] = {}
    for rows in batch_by_length(list(map(len, inputs)), tokens=_TOKENS_AT_ONCE):
        batch = Run(model.device).inputs([inputs[i] for i in rows.tolist()])
        found.update(zip(rows.tolist(), finish(model.encode(batch)).sequences(), strict=True))
    return [found[i] for i in range(len(inputs))]


def fit_probe(features: Array, wanted: Array, problem_type: ProblemType) -> tuple[Array, Array]:
    """The weight and the bias of logistic or ridge regression."""
    length = np.sqrt(np.square(features).sum(1).mean()) or np.float32(1)
    centre = features.mean(0)  # which only moves the bias, and makes the problem far better conditioned
    x = np.hstack([(features - centre) / length, np.full((len(features), 1), 0.1, np.float32)])
    penalty = np.append(np.full(len(centre), problem_type.penalty), 1e-5).astype(np.float32)

    def cost(weights: Array) -> tuple[float, Array]:
        losses, dlogits = problem_type.loss(x @ weights.T, wanted)
        value = losses.sum(dtype=float) + (penalty * weights**2).sum(dtype=float) / 2
        return value, dlogits.T @ x + penalty * weights

    iterations = np.clip(_MOST_MULTIPLY_ADDS // (2 * x.size * problem_type.outputs), 5, _MOST_ITERATIONS)
    weights = minimise(cost, np.zeros((problem_type.outputs, x.shape[1]), np.float32), int(iterations))
    weight = weights[:, :-1] / length
    return weight, 0.1 * weights[:, -1] - weight @ centre


def minimise(cost: Callable[[Array], tuple[float, Array]], point: Array, iterations: int) -> Array:
    """L-BFGS, with a backtracking line search (Nocedal and Wright, algorithms 7.4 and 3.1)."""
    (value, gradient), history = cost(point), deque[tuple[Array, Array, float]](maxlen=_REMEMBERED)
    for _ in range(iterations):
        direction, shares = -gradient, []
        for step, change, curvature in reversed(history):
            shares.append(np.vdot(step, direction) / curvature)
            direction = direction - shares[-1] * change
        if history:
            _, change, curvature = history[-1]
            direction = direction * (curvature / np.vdot(change, change))
        for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
            direction = direction + (share - np.vdot(change, direction) / curvature) * step
        for halvings in range(30):
            step = direction / 2**halvings
            new_value, new_gradient = cost(point + step)
            if new_value <= value + 1e-4 * np.vdot(gradient, step):
                break
        if not value - new_value > 1e-6 * abs(value):
            break
        if (curvature := float(np.vdot(step, new_gradient - gradient))) > 0:
            history.append((step, new_gradient - gradient, curvature))
        point, value, gradient = point + step, new_value, new_gradient
    return point
