"""From a vector for each token to a vector for each sequence."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import gather_rows

POOLINGS = ("mean", "first", "last")


class Pooling(NamedTuple):
    """How an embedder turns its token embeddings into a sentence embedding."""

    kind: str = "mean"
    normalise: bool = False  # to a length of 1
    features: int | None = None  # how many of the first features are then kept, if not all
    # If prompts are left out: how many first tokens of an input, and of its match, to drop before pooling.
    unpooled: tuple[int, int] | None = None

    def of(self, tokens: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[tokens, width]` to `[features]`."""
        kept = {"mean": tokens, "first": tokens[:1], "last": tokens[-1:]}[self.kind]
        vector: NDArray[np.float32] = kept.sum(0) / max(1, len(kept))
        length = max(1e-12, float(np.linalg.norm(vector))) if self.normalise else 1
        return (vector / length)[: self.features]


@op
def pool(x: Tensor, kind: str = "mean") -> Tensor:
    """Each sequence's `mean`, `first` or `last` row. An empty sequence gives zeros."""
    if kind not in POOLINGS:
        raise InputError(f"pooling must be one of {', '.join(POOLINGS)}, not {kind!r}")
    backend, layout, width, x_gradient = x.run.backend, x.layout, x.width, x.gradient
    filled = layout.lengths > 0
    chosen = np.where(filled, layout.starts + (layout.lengths - 1 if kind == "last" else 0), -1)

    if kind == "mean":
        out = backend.empty((len(layout), width))
        backend.mean_rows(x.data, layout.spans, out)
    else:
        out = gather_rows(backend, x.data, chosen)

    def backward(dy: Buffer) -> None:
        if kind == "mean":
            dx = backend.empty((layout.tokens, width))
            backend.mean_rows_backward(dy, layout.spans, dx)
        else:
            owners = np.full(layout.tokens, -1, np.int32)
            owners[chosen[filled]] = np.flatnonzero(filled)
            dx = gather_rows(backend, dy, owners)
        x_gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, layout.pooled, out), backward)
