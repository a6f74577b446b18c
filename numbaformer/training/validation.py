"""What a validation finds."""

from typing import Any, NamedTuple

from numpy.typing import NDArray


class ValidationResult(NamedTuple):
    """A model's selection metric, and the calibration that it is saved with."""

    name: str = ""
    score: float = 0.0
    error: float = 0.0  # the score's standard error, if a later model that is within it should be preferred
    scale: float = 1.0  # of the logits
    shift: float | NDArray[Any] = 0.0
