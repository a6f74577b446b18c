"""What a head's logits mean, in NumPy: their loss, their selection metric, and how to calibrate them.

Calibration is a scale and a shift of the logits. Both are folded into the head's weights when it is saved.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.logits import log_softmax
from numbaformer.losses import multi_hot
from numbaformer.training.statistics import correlation_error, spearman, standard_error
from numbaformer.training.validation import ValidationResult

Array: TypeAlias = NDArray[Any]

_SCALE_DOUBT = 0.4  # the deviation of the prior on a scale's logarithm
_FEWEST_ROWS = 6  # to calibrate on
_SHIFTS = np.array(sorted(np.linspace(-4, 4, 81), key=abs))  # of a threshold; on a tie the smallest wins
_SHIFT_DOUBT = 10  # decisions that a label must get right besides, to move its threshold by one logit
_LOGITS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class ProblemType(ABC):
    outputs: int
    pairs: bool = field(default=False, kw_only=True)  # whether a row is two texts

    @property
    def penalty(self) -> float:
        """On the squared weights of a linear probe, for features of length 1.

        A pair's likeness lies in a few strong features. The weak ones tell its topic, which misleads.
        """
        return 0.3 if self.pairs else 0.01

    @property
    def softening(self) -> float:
        """Of a probe's logits before fine-tuning."""
        return 1.0

    def uncalibrated(self) -> ValidationResult:
        """For a model of which no row could be held out."""
        return ValidationResult()

    @abstractmethod
    def dense(self, targets: Sequence[Any]) -> Array:
        """`[rows, outputs]`."""

    @abstractmethod
    def loss(self, logits: Array, wanted: Array) -> tuple[Array, Array]:
        """Each row's, and its gradient."""

    @abstractmethod
    def validate(self, logits: Array, wanted: Array) -> ValidationResult:
        """From rows that the model has not learned."""

    def _best_scale(self, logits: Array, wanted: Array) -> float:
        """Temperature scaling (Guo and others, 2017), with a prior that a few rows cannot overrule."""
        if len(logits) < _FEWEST_ROWS:
            return 1.0
        every = max(1, logits.size // _LOGITS_AT_ONCE)

        def cost(log_scale: float) -> float:
            losses = self.loss(np.exp(log_scale) * logits[::every], wanted[::every])[0]
            return float(losses.sum()) + (log_scale / _SCALE_DOUBT) ** 2 / 2

        low, high = -4.0, 4.0
        for _ in range(16):
            third = (high - low) / 3
            low, high = (low, high - third) if cost(low + third) < cost(high - third) else (low + third, high)
        return float(np.exp((low + high) / 2))


@dataclass(frozen=True)
class OneLabel(ProblemType):
    class_weights: Sequence[float] | None = None

    @property
    def penalty(self) -> float:
        return super().penalty if self.pairs else 0.02

    @property
    def softening(self) -> float:
        """A probe of single texts is sure of the rows that it has learned, which would leave no gradient."""
        return 1.0 if self.pairs else 0.45

    def dense(self, targets: Sequence[Any]) -> Array:
        return np.asarray(np.asarray(targets)[:, None] == np.arange(self.outputs))

    def loss(self, logits: Array, wanted: Array) -> tuple[Array, Array]:
        log_probs = log_softmax(logits)
        weights = np.array(self.class_weights or np.ones(self.outputs), np.float32)[wanted.argmax(1)]
        return -weights * log_probs[wanted], weights[:, None] * (np.exp(log_probs) - wanted)

    def validate(self, logits: Array, wanted: Array) -> ValidationResult:
        given = self.dense(logits.argmax(1))
        right, either = (given & wanted).sum(0), given.sum(0) + wanted.sum(0)
        if self.class_weights:
            name, score = "macro_f1", float(np.mean(200 * right[either > 0] / either[either > 0]))
        else:
            name, score = "accuracy", 100 * int(right.sum()) / len(logits)
        return ValidationResult(
            name, score, standard_error(score, len(logits)), self._best_scale(logits, wanted)
        )


@dataclass(frozen=True)
class SeveralLabels(ProblemType):
    def dense(self, targets: Sequence[Any]) -> Array:
        return multi_hot(targets, self.outputs)

    def loss(self, logits: Array, wanted: Array) -> tuple[Array, Array]:
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-abs(logits)))
        return (softplus - logits * wanted).sum(1), np.exp(logits - softplus) - wanted

    def validate(self, logits: Array, wanted: Array) -> ValidationResult:
        """One threshold has the best micro-F1. A label leaves it only on the evidence of many rows."""
        scale = self._best_scale(logits, wanted)

        def counts(shift: float | Array) -> tuple[Array, Array]:
            given = scale * logits + shift > 0
            return (given & wanted).sum(0), given.sum(0) + wanted.sum(0)

        right, either = np.array(list(map(counts, _SHIFTS))).transpose(1, 0, 2)  # [shifts, labels]
        f1 = 2 * right.sum(1) / either.sum(1).clip(1)
        shared = _SHIFTS[f1.argmax()]
        gains = 2 * right - f1.max() * either  # what each label adds to the micro-F1, to first order
        shift = _SHIFTS[(gains - _SHIFT_DOUBT * abs(_SHIFTS - shared)[:, None]).argmax(0)]
        right, either = counts(shift)
        score = 200 * int(right.sum()) / max(1, int(either.sum()))
        return ValidationResult("micro_f1", score, standard_error(score, len(logits)), scale, shift)


@dataclass(frozen=True)
class Regression(ProblemType):
    """The model learns standardised targets, and its calibration puts them back on the data's scale."""

    mean: float = 0.0
    deviation: float = 1.0

    @property
    def penalty(self) -> float:
        return 3.0 if self.pairs else 1.0

    def uncalibrated(self) -> ValidationResult:
        return ValidationResult(scale=self.deviation, shift=self.mean)

    def dense(self, targets: Sequence[Any]) -> Array:
        return np.array(targets, np.float32).reshape(-1, 1)

    def loss(self, logits: Array, wanted: Array) -> tuple[Array, Array]:
        return np.square(logits - wanted)[:, 0], 2 * (logits - wanted)

    def validate(self, logits: Array, wanted: Array) -> ValidationResult:
        score = spearman(logits[:, 0], wanted[:, 0])
        return ValidationResult(
            "spearman", score, correlation_error(score, len(logits)), self.deviation, self.mean
        )
