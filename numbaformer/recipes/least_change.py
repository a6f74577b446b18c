"""The least change to some rows of a head that gets new examples right."""

from typing import NamedTuple

import numpy as np

from numbaformer.recipes.probe import minimise
from numbaformer.training.objectives import Array

_ON_REHEARSED, _ON_WEIGHTS = 0.4, 0.002  # the penalties, where an example's squared shortfall costs 1
_ITERATIONS = 150


class Head(NamedTuple):
    weight: Array  # [labels, width]
    bias: Array

    def logits(self, features: Array) -> Array:
        return np.asarray(features @ self.weight.T + self.bias)


class Goal(NamedTuple):
    """What the head should say of each example, and by how much."""

    features: Array  # [examples, width]
    wanted: Array  # [examples, labels] of flags
    margins: Array  # [labels]
    is_exclusive: bool  # whether labels compete, or each is a yes or a no of its own

    def shortfall(self, logits: Array) -> tuple[float, Array]:
        """The squared hinge loss, and its gradient. An example that is right by its margin costs nothing."""
        if self.is_exclusive:
            floor = logits[self.wanted] - self.margins[self.wanted.argmax(1)]
            excess = np.maximum(0, logits - floor[:, None]) * ~self.wanted
            gradient = excess - self.wanted * excess.sum(1, keepdims=True)
        else:
            signs = np.where(self.wanted, np.float32(1), np.float32(-1))
            excess = np.maximum(0, self.margins - signs * logits)
            gradient = -signs * excess
        return float(np.square(excess).sum(dtype=float)) / 2, gradient

    def mistakes(self, head: Head) -> Array:
        """A flag for each example."""
        return np.asarray((decisions(head.logits(self.features), self.is_exclusive) != self.wanted).any(1))


def decisions(logits: Array, is_exclusive: bool) -> Array:
    """`[examples, labels]` of flags."""
    return np.asarray(logits.argmax(1)[:, None] == np.arange(logits.shape[1]) if is_exclusive else logits > 0)


def leads(logits: Array, is_exclusive: bool) -> Array:
    """By how much each example's best label wins."""
    ordered = np.sort(logits, 1)
    return np.asarray(ordered[:, -1] - ordered[:, -2] if is_exclusive else ordered[:, -1])


def change_least(head: Head, rows: Array, goal: Goal, rehearsed: Array) -> Head:
    """Move these `rows` towards the goal, while their logits for the `rehearsed` features move little."""
    centre = rehearsed.mean(0)
    length = np.sqrt(np.square(rehearsed - centre).sum(1).mean()) or np.float32(1)

    def scaled(features: Array) -> Array:
        return np.hstack([(features - centre) / length, np.ones((len(features), 1), np.float32)])

    x, others, before = scaled(goal.features), scaled(rehearsed), head.logits(goal.features)
    penalty = _ON_REHEARSED * len(head.bias) / len(others) * (others.T @ others)
    penalty += _ON_WEIGHTS * np.eye(len(penalty), dtype=np.float32)

    def cost(change: Array) -> tuple[float, Array]:
        logits = before.copy()
        logits[:, rows] += x @ change.T
        loss, dlogits = goal.shortfall(logits)
        pull = change @ penalty
        return loss + float(np.vdot(pull, change)) / 2, dlogits[:, rows].T @ x + pull

    change = minimise(cost, np.zeros((len(rows), x.shape[1]), np.float32), _ITERATIONS)
    weight, bias = head.weight.copy(), head.bias.copy()
    weight[rows] += change[:, :-1] / length
    bias[rows] += change[:, -1] - change[:, :-1] @ centre / length
    return Head(weight, bias)
