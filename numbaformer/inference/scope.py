"""How like a classifier's training data a text is, by the features that its head reads.

That is the Mahalanobis distance to the nearest label's centre (Lee and others, 2018): a plain distance, but
for the few directions in which the rows of one label differ most, which count for less.
"""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import InputError

Floats = NDArray[np.float32]

IN_SCOPE = "in_scope"  # the name of the result, and of an ONNX graph's output


@dataclass(frozen=True, eq=False)
class Scope:
    """A squared distance is |x - centre|² - |directions · (x - centre)|², where x has a length of 1."""

    centres: Floats  # [labels, width]
    directions: Floats  # [count, width]
    limit: float = 0.0  # the squared distance at which a text is half in scope
    slope: float = 1.0  # of the logit of being in scope, as that distance falls

    def of(self, features: Floats) -> Floats:
        """From 0 to 1, for each row."""
        logits = self.slope * (self.limit - self.distances(features))
        return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)

    def distances(self, features: Floats) -> Floats:
        """Squared, to the nearest centre."""
        if features.shape[1] != self.centres.shape[1]:
            raise InputError("the scope in config.json belongs to a model of another width")
        x = unit(features)
        # A matrix product would wake BLAS's threads, which then spin beside the model's.
        along = np.einsum("rw,dw->rd", x, self.directions)
        to_centres = np.einsum("rw,cw->rc", x, self.weight) + self.bias
        return np.asarray(to_centres.min(1) - np.square(along).sum(1))

    @cached_property
    def weight(self) -> Floats:
        """With the square multiplied out, each centre's part is linear in x."""
        return np.asarray(-2 * (self.centres - self.centres @ self.directions.T @ self.directions))

    @cached_property
    def bias(self) -> Floats:
        return np.asarray(1 - (self.weight * self.centres).sum(1) / 2)

    def stored(self) -> dict[str, Any]:
        """For `config.json`, with the matrices in float16."""
        matrices = {"centres": self.centres, "directions": self.directions}
        spelled = {
            name: base64.b64encode(each.astype("<f2").tobytes()).decode() for name, each in matrices.items()
        }
        return {"width": self.centres.shape[1], "limit": self.limit, "slope": self.slope, **spelled}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        try:
            centres, directions = (
                np.frombuffer(base64.b64decode(stored[name]), "<f2")
                .astype(np.float32)
                .reshape(-1, stored["width"])
                for name in ("centres", "directions")
            )
            scope = cls(centres, directions, float(stored["limit"]), float(stored["slope"]))
            if not (len(centres) and np.isfinite([*scope.bias, scope.limit, scope.slope]).all()):
                raise ValueError("it has no centres, or numbers that are not finite")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the scope in config.json is damaged: {error}") from None
        return scope


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    """Each row, with a length of 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
