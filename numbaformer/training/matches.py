"""An embedder's examples: pairs, triplets or scored pairs, or texts that are paired by their labels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.packed import Lazy, Packed
from numbaformer.losses import Match
from numbaformer.training.examples import Examples


@dataclass(frozen=True)
class Matches(Examples):
    columns: Sequence[Packed] = ()  # the texts, their matches, and their hard negatives
    labels: NDArray[np.int32] | None = None
    cosines: NDArray[np.float64] | None = None

    @classmethod
    def of(cls, columns: Sequence[Packed], labels: Any = None, cosines: Any = None) -> Self:
        tokens = np.sum([each.lengths() for each in columns], 0)
        if labels is not None:  # each text brings a partner
            tokens *= 2
        return cls(columns[0], None, np.ones(len(tokens), np.int64), tokens, columns, labels, cosines)

    def draw(self, generator: np.random.Generator) -> tuple[Sequence[Any], Sequence[Any]]:
        """A labelled text gets another partner in each epoch."""
        texts, labels, cosines = self.inputs, self.labels, self.cosines
        if labels is not None:
            partners = _partners(labels, generator)
            return texts, Lazy(len(self), lambda i: Match(texts[int(partners[i])], label=int(labels[i])))
        if cosines is not None:
            return texts, Lazy(len(self), lambda i: Match(self.columns[1][i], cosine=float(cosines[i])))
        return texts, Lazy(len(self), lambda i: Match(*(column[i] for column in self.columns[1:])))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for column in self.columns:
            for ids in column.separated():
                digest.update(ids.tobytes())
        for values in (self.labels, self.cosines):
            if values is not None:
                digest.update(values.tobytes())
        return digest.hexdigest()


def _partners(labels: NDArray[np.int32], generator: np.random.Generator) -> NDArray[np.int64]:
    """Each label's rows stand in a ring, in random order, and each takes the next."""
    order: NDArray[Any] = np.lexsort((generator.random(len(labels)), labels))
    ordered = labels[order]
    firsts = np.searchsorted(ordered, ordered)  # where each row's ring starts
    counts = np.bincount(labels)[ordered]
    partners = np.empty_like(order)
    partners[order] = order[firsts + (np.arange(len(order)) - firsts + 1) % counts]
    return partners
