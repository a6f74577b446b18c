"""Taking some of a batch's tokens, for a head or an expert, and putting them back."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend, Buffer
from numbaformer.ops.common import check_flags, gather_rows


@op
def select(x: Tensor, chosen: ArrayLike) -> Tensor:
    """The rows of x for which `chosen`, with a boolean for each token of the batch, is true."""
    backend, kept, x_gradient = x.run.backend, check_flags(chosen, x), x.gradient

    def backward(dy: Buffer) -> None:
        x_gradient.add(backend, _scatter(backend, dy, kept))

    out = gather_rows(backend, x.data, np.flatnonzero(kept))
    return x.run.record(Tensor(x.run, x.layout.among(kept), out), backward)


@op
def scatter(rows: Tensor, chosen: ArrayLike, like: Tensor) -> Tensor:
    """The inverse of `select(like, chosen)`: `rows` at the chosen tokens, and zeros at the others."""
    backend, kept, gradient = rows.run.backend, check_flags(chosen, like), rows.gradient
    if like.run is not rows.run or kept.sum() != rows.layout.tokens:
        raise InputError(
            f"{kept.sum()} chosen tokens need as many rows of their run, not {rows.layout.tokens}"
        )

    def backward(dy: Buffer) -> None:
        gradient.add(backend, gather_rows(backend, dy, np.flatnonzero(kept)))

    return rows.run.record(Tensor(rows.run, like.layout, _scatter(backend, rows.data, kept)), backward)


def _scatter(backend: Backend, rows: Buffer, kept: NDArray[np.bool_]) -> Buffer:
    return gather_rows(backend, rows, np.where(kept, kept.cumsum() - 1, -1))
