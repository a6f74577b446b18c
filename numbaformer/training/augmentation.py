"""Pictures to train on, of which each epoch shows a different part."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.packed import Lazy
from numbaformer.training.examples import Examples


@dataclass(frozen=True)
class Augmented(Examples):
    """The seed, the epoch and the row fix each part, so a run that resumes sees the same ones."""

    plain: Examples

    @classmethod
    def of(cls, plain: Examples) -> "Augmented":
        return cls(**{each.name: getattr(plain, each.name) for each in fields(Examples)}, plain=plain)

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], Sequence[Any] | None]:
        pictures, targets = self.plain.draw(generator)
        seed = int(generator.integers(1 << 62))
        return Lazy(len(pictures), lambda row: pictures[row].augmented([seed, row])), targets

    def among(self, rows: NDArray[np.int64]) -> Examples:
        return self.of(self.plain.among(rows))

    def digest(self) -> str:
        return self.plain.digest()
