"""Features side by side."""

from itertools import accumulate

from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import Buffer, Columns
from numbaformer.ops.common import check_beside


@op
def concatenate(x: Tensor, *others: Tensor) -> Tensor:
    """For each token, x's features followed by each other tensor's."""
    for other in others:
        check_beside(x, other, "each part")
    backend, tokens, parts = x.run.backend, x.layout.tokens, (x, *others)
    *starts, total = accumulate((part.width for part in parts), initial=0)
    places = [(part.gradient, start, part.width) for part, start in zip(parts, starts, strict=True)]
    out = backend.empty((tokens, total))
    for part, start in zip(parts, starts, strict=True):
        backend.copy_rows(Columns(part.data, 0, part.width), None, Columns(out, start, part.width), None)

    def backward(dy: Buffer) -> None:
        for gradient, start, width in places:
            dx = backend.empty((tokens, width))
            backend.copy_rows(Columns(dy, start, width), None, Columns(dx, 0, width), None)
            gradient.add(backend, dx)

    return x.run.record(Tensor(x.run, x.layout, out), backward)
