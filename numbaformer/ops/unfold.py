"""Putting each token's neighbours side by side, which makes a convolution of the linear layer after it."""

import numpy as np

from numbaformer.core.decoding import Decoding
from numbaformer.core.layout import Integers, Layout, stage_rows
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns


@op
def unfold(x: Tensor, size: int, stride: int = 1) -> Tensor:
    """For every `stride`th token of each sequence, the features of the `size` tokens that centre on it.

    Beyond a sequence's ends they are zeros. `[tokens, width]` becomes `[tokens / stride, size · width]`.
    """
    if size < 1 or size % 2 == 0 or stride < 1:
        raise InputError(f"unfold takes an odd size and a stride of at least 1, not {size} and {stride}")
    if isinstance(x.run, Decoding):
        raise InputError("unfold looks at later tokens, so it belongs in an encoder")
    backend, layout, width, x_gradient = x.run.backend, x.layout, x.width, x.gradient
    is_centre = layout.host_positions % stride == 0
    neighbours = [_rows_at(layout, offset)[is_centre] for offset in range(-(size // 2), size // 2 + 1)]
    out = backend.empty((len(neighbours[0]), size * width))
    for i, rows in enumerate(neighbours):
        backend.copy_rows(Columns.of(x.data), stage_rows(backend, rows), Columns(out, i * width, width), None)

    def backward(dy: Buffer) -> None:
        for i, rows in enumerate(neighbours):
            readers = np.full(layout.tokens, -1)  # for each row of x, the row of the result that took it
            readers[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
            dx = backend.empty((layout.tokens, width))
            backend.copy_rows(
                Columns(dy, i * width, width), stage_rows(backend, readers), Columns.of(dx), None
            )
            x_gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, layout if stride == 1 else layout.among(is_centre), out), backward)


def _rows_at(layout: Layout, offset: int) -> Integers:
    """For each row, the one that is so many places on in its sequence, or -1 if there is none."""
    places = layout.host_positions + offset
    is_inside = (places >= 0) & (places < layout.lengths.repeat(layout.lengths))
    return np.where(is_inside, np.arange(layout.tokens) + offset, -1)
