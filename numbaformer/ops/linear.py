"""The linear layer."""

from numbaformer.core.module import Parameter
from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import check_projection, closing_backward, closing_epilogue, projection_backward


@op
def linear(
    x: Tensor,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """dropout(x · weightᵀ + bias) + residual, with `weight` as `[out, in]`."""
    backend, inputs, x_gradient = x.run.backend, x.data, x.gradient
    width = check_projection(x, x.width, weight, bias)
    epilogue, residual_gradient = closing_epilogue(x, width, dropout, residual)
    drop = epilogue.dropout
    out = backend.empty((x.layout.tokens, width))
    backend.linear(inputs, weight, bias, out, epilogue)

    def backward(dy: Buffer) -> None:
        dy = closing_backward(backend, dy, drop, residual_gradient)
        projection_backward(backend, dy, inputs, weight, bias, x_gradient)

    return x.run.record(Tensor(x.run, x.layout, out), backward, weight, bias)
