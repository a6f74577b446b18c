"""The least change to some rows of a head that gets new examples right."""

from typing import NamedTuple

import numpy as np

from numbaformer.recipes.probe import minimise
from numbaformer.training.problem_types import Array

# The costs, where a new example's squared shortfall costs 1.
_ON_SHORTFALLS = 1.0  # of each rehearsed example
_ON_LOGITS = 0.4  # for each label, on the mean squared change of the rehearsed examples' logits
_ON_WEIGHTS = 0.002  # on their squared change, for features of length 1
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
    margins: Array  # [examples, labels], or what broadcasts to that
    is_exclusive: bool  # whether labels compete, or each is a yes or a no of its own

    @classmethod
    def to_learn(cls, features: Array, wanted: Array, margins: Array, is_exclusive: bool) -> "Goal":
        """`margins` has one for each label."""
        margins = np.maximum(1, margins).astype(np.float32)
        return cls(
            features, wanted, margins[wanted.argmax(1), None] if is_exclusive else margins, is_exclusive
        )

    def to_keep(self, head: Head, features: Array) -> "Goal":
        """For other examples: the answers that the head gives now, by half of their present margins."""
        logits = head.logits(features)
        gaps = logits.max(1, keepdims=True) - logits if self.is_exclusive else abs(logits)
        margins = np.minimum(gaps / 2, self.margins.max())
        return Goal(features, decisions(logits, self.is_exclusive), margins, self.is_exclusive)

    def shortfall(self, logits: Array) -> tuple[float, Array]:
        """The squared hinge loss, and its gradient. An example that is right by its margin costs nothing."""
        if self.is_exclusive:
            excess = np.maximum(0, logits + self.margins - logits[self.wanted][:, None]) * ~self.wanted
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
    """Move these `rows` towards the goal, while the `rehearsed` features keep their answers."""
    centre = rehearsed.mean(0)
    length = np.sqrt(np.square(rehearsed - centre).sum(1).mean()) or np.float32(1)

    def scaled(features: Array) -> Array:
        return np.hstack([(features - centre) / length, np.ones((len(features), 1), np.float32)])

    x, others, share = scaled(goal.features), scaled(rehearsed), len(head.bias) / len(rehearsed)
    terms = [(goal, x, 1.0), (goal.to_keep(head, rehearsed), others, _ON_SHORTFALLS)]
    starts = [head.logits(goal.features), head.logits(rehearsed)]
    penalty = _ON_LOGITS * share * (others.T @ others)
    penalty += _ON_WEIGHTS * np.eye(len(penalty), dtype=np.float32)

    def cost(change: Array) -> tuple[float, Array]:
        gradient = change @ penalty
        value = float(np.vdot(gradient, change)) / 2
        for (term, inputs, weight), start in zip(terms, starts, strict=True):
            logits = start.copy()
            logits[:, rows] += inputs @ change.T
            loss, dlogits = term.shortfall(logits)
            value += weight * loss
            gradient += weight * dlogits[:, rows].T @ inputs
        return value, gradient

    change = minimise(cost, np.zeros((len(rows), x.shape[1]), np.float32), _ITERATIONS)
    weight, bias = head.weight.copy(), head.bias.copy()
    weight[rows] += change[:, :-1] / length
    bias[rows] += change[:, -1] - change[:, :-1] @ centre / length
    return Head(weight, bias)
