"""What a student copies from its teacher's outputs, and how their agreement is measured.

A task that can be distilled names one of these.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numbaformer import ops
from numbaformer.core.logits import log_softmax
from numbaformer.core.loss import Loss
from numbaformer.core.tensor import Tensor
from numbaformer.training.problem_types import Array
from numbaformer.training.statistics import spearman

_COMPARED_VECTORS = 500
_TEMPERATURE = 2.0  # which gives the unlikely labels a say. Its square keeps the gradient's size
_VECTOR_WEIGHT = 20.0  # a squared distance between vectors of length 1 is small beside the other losses


@dataclass(frozen=True)
class Imitation(ABC):
    measure = "agreement"  # the name of what `agreement` gives
    fair = 85.0  # a student that reaches less gets a warning

    @abstractmethod
    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        """From 0 to 100, between the two models' predictions for the same texts."""


@dataclass(frozen=True)
class WrittenAnswers(Imitation):
    """Sequence-level distillation (Kim and Rush, 2016): the student learns what the teacher writes."""

    measure, fair = "chrf", 65.0

    chrf: Callable[[Sequence[str], Sequence[str]], float]  # of some texts, against their references
    ids_in: Callable[[Sequence[str]], set[int]]  # the tokens that are needed to write some texts

    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        return self.chrf(students, teachers)


@dataclass(frozen=True)
class SoftTargets(Imitation):
    """The student of an encoder learns its outputs (Hinton and others, 2015)."""

    prefixes: Sequence[str] = field(default=("",), kw_only=True)  # each text is learned after one of them
    truncation_side: str = field(default="right", kw_only=True)

    def outputs(self, model: Any, hidden: Tensor) -> Tensor:
        logits: Tensor = model.logits(hidden)
        return logits

    def units(self, outputs: Array) -> tuple[float, float]:
        """The scale and the shift that are taken out of the teacher's outputs while the student learns."""
        return 1.0, 0.0

    @abstractmethod
    def loss(self, outputs: Tensor, wanted: Array) -> Loss:
        """The mean over the rows of the student's outputs. `wanted` has the teacher's."""


@dataclass(frozen=True)
class Probabilities(SoftTargets):
    """Labels that compete."""

    def loss(self, outputs: Tensor, wanted: Array) -> Loss:
        softened = np.exp(log_softmax(wanted / _TEMPERATURE))
        return _TEMPERATURE**2 * ops.soft_cross_entropy(outputs * (1 / _TEMPERATURE), softened)

    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        return 100 * float(np.mean([one == other for one, other in zip(teachers, students, strict=True)]))


@dataclass(frozen=True)
class Flags(Probabilities):
    """Each label is a yes or a no of its own. The models agree on a text if they give it the same labels."""

    def loss(self, outputs: Tensor, wanted: Array) -> Loss:
        return ops.binary_cross_entropy(outputs, np.exp(-np.logaddexp(0, -wanted)))


@dataclass(frozen=True)
class Entities(Probabilities):
    """A label for each token."""

    measure, fair = "f1", 75.0

    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        wanted, found = (
            {(row, each["start"], each["end"], each["type"]) for row, own in enumerate(side) for each in own}
            for side in (teachers, students)
        )
        return 200 * len(wanted & found) / (len(wanted) + len(found)) if wanted or found else 100.0


@dataclass(frozen=True)
class Numbers(SoftTargets):
    measure = "spearman"

    def units(self, outputs: Array) -> tuple[float, float]:
        return float(outputs.std()) or 1.0, float(outputs.mean())

    def loss(self, outputs: Tensor, wanted: Array) -> Loss:
        return ops.squared_error(outputs, wanted)

    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        return spearman(np.array(teachers), np.array(students))


@dataclass(frozen=True)
class Vectors(SoftTargets):
    """Sentence embeddings. A student's may be narrower, so the cosines between texts are compared."""

    measure = "spearman"

    pooling: str

    def outputs(self, model: Any, hidden: Tensor) -> Tensor:
        return ops.pool(hidden, self.pooling)

    def loss(self, outputs: Tensor, wanted: Array) -> Loss:
        return _VECTOR_WEIGHT * ops.squared_error(ops.l2_normalise(outputs), directions(wanted))

    def agreement(self, teachers: Sequence[Any], students: Sequence[Any]) -> float:
        return spearman(_cosines(teachers), _cosines(students))


def directions(vectors: Array) -> Array:
    """Each row, scaled to a length of 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


def _cosines(vectors: Sequence[Any]) -> Array:
    """Of each pair."""
    units = directions(np.array(vectors[:_COMPARED_VECTORS]))
    return np.asarray((units @ units.T)[np.triu_indices(len(units), 1)])
