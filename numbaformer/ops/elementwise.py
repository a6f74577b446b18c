"""Ops on single elements, for where no matrix multiply is at hand to carry them."""

from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import Buffer, Epilogue
from numbaformer.ops.common import activation_code, check_beside, closing_backward, closing_epilogue


@op
def add(x: Tensor, y: Tensor) -> Tensor:
    """x + y."""
    check_beside(x, y, "the second term")
    return _close(x, 0.0, y)


@op
def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zero each element with probability `rate` and scale the rest up to match."""
    return _close(x, rate, None) if x.run.training and rate != 0 else x


@op
def activate(x: Tensor, activation: str) -> Tensor:
    """`relu`, `gelu`, `gelu_tanh` or `tanh` of each element."""
    backend, inputs, x_gradient = x.run.backend, x.data, x.gradient
    code = activation_code(activation)
    out = backend.empty(inputs.shape)
    backend.elementwise(inputs, out, Epilogue(code))

    def backward(dy: Buffer) -> None:
        dx = backend.empty(inputs.shape)
        backend.elementwise(dy, dx, Epilogue(code, slope_at=inputs, residual=x_gradient.value))
        x_gradient.value = dx

    return x.run.record(Tensor(x.run, x.layout, out), backward)


def _close(x: Tensor, rate: float, residual: Tensor | None) -> Tensor:
    backend, x_gradient = x.run.backend, x.gradient
    epilogue, residual_gradient = closing_epilogue(x, x.width, rate, residual)
    drop = epilogue.dropout
    out = backend.empty(x.data.shape)
    backend.elementwise(x.data, out, epilogue)

    def backward(dy: Buffer) -> None:
        x_gradient.add(backend, closing_backward(backend, dy, drop, residual_gradient))

    return x.run.record(Tensor(x.run, x.layout, out), backward)
