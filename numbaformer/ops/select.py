"""Keeping some of a batch's tokens, so that a head and a loss work on those alone."""

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import gather_rows


@op
def select(x: Tensor, chosen: ArrayLike) -> Tensor:
    """The rows of x for which `chosen`, with a boolean for each token of the batch, is true."""
    backend, kept, x_gradient = x.run.backend, np.array(chosen), x.gradient
    if kept.dtype != bool or kept.shape != (x.layout.tokens,):
        raise InputError(f"{x.layout.tokens} tokens need as many booleans, not {kept.dtype} {kept.shape}")

    def backward(dy: Buffer) -> None:
        x_gradient.add(backend, gather_rows(backend, dy, np.where(kept, kept.cumsum() - 1, -1)))

    out = gather_rows(backend, x.data, np.flatnonzero(kept))
    return x.run.record(Tensor(x.run, x.layout.among(kept), out), backward)
