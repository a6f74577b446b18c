"""Checks and steps that several ops share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.layout import Integers, stage_rows
from numbaformer.core.module import Parameter
from numbaformer.core.tensor import Gradient, OpContext, Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.projections import Backward
from numbaformer.kernels.protocol import (
    ACTIVATIONS,
    ADD,
    Backend,
    Buffer,
    Columns,
    Dropout,
    Epilogue,
    Operand,
)

EXCLUDED = -1e9  # added to a logit, so that a softmax gives it nothing


def activation_code(name: str | None) -> int:
    if name not in ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(filter(None, ACTIVATIONS))}, not {name!r}")
    return ACTIVATIONS[name]


def check_beside(x: Tensor, other: Tensor, name: str, width: int | None = None) -> None:
    """Make sure that `other` has a row for each of x's, in the same run."""
    if not isinstance(other, Tensor) or other.run is not x.run or not other.layout.matches(x.layout):
        raise InputError(f"{name} must be a tensor of the same run and the same sequences as the input")
    if width is not None and other.width != width:
        raise InputError(f"{name} has width {other.width}, not {width}")


def check_flags(flags: ArrayLike, x: Tensor) -> NDArray[np.bool_]:
    """A copy of `flags`, once it is known to have a boolean for each of x's rows."""
    array = np.array(flags)
    if array.dtype != bool or array.shape != (x.layout.tokens,):
        raise InputError(f"{x.layout.tokens} tokens need as many booleans, not {array.dtype} {array.shape}")
    return array


def check_projection(x: Tensor, width: int, weight: Parameter, bias: Parameter | None) -> int:
    """Make sure that `weight` and `bias` map rows of this width, and return the width they give."""
    outputs = weight.shape[0] if weight.shape else 0
    x.run.check(weight, "the weight", (outputs, width))
    x.run.check(bias, "the bias", (outputs,))
    return outputs


def fused_epilogue(
    x: Tensor, width: int, dropout: float, residual: Tensor | None
) -> tuple[Epilogue, Gradient | None]:
    """The `dropout(result) + residual` that ends a sub-layer, and where the residual's gradient goes."""
    drop = x.run.dropout(dropout, x.layout)
    if residual is None:
        return Epilogue(dropout=drop), None
    check_beside(x, residual, "the residual", width)
    return Epilogue(dropout=drop, residual=residual.data), residual.gradient


def epilogue_backward(
    backend: Backend, dy: Buffer, drop: Dropout | None, residual: Gradient | None
) -> Buffer:
    """Give the residual its gradient, and return the gradient from before dropout."""
    if residual is not None:
        residual.add(backend, dy)
    if drop is None:
        return dy
    kept = backend.empty(dy.shape)
    backend.elementwise(dy, kept, Epilogue(dropout=drop))
    return kept


def compute(backend: Backend, operator: int, a: Buffer, b: Buffer | Operand | float = 1.0) -> Buffer:
    """A new buffer like `a`, from the `arithmetic` kernel."""
    out = backend.empty(a.shape)
    other = b if isinstance(b, Operand) else Operand(number=b) if isinstance(b, float) else Operand(b)
    backend.arithmetic(operator, Operand(a), other, out)
    return out


def filled(backend: Backend, shape: tuple[int, int], number: float) -> Buffer:
    out = backend.empty(shape)
    backend.arithmetic(ADD, Operand(number=number), Operand(), out)
    return out


def reduce_rows(backend: Backend, x: Buffer, is_maximum: bool = False) -> Buffer:
    """`[tokens, 1]`: each row's sum, or its maximum."""
    out = backend.empty((x.shape[0], 1))
    backend.reduce_rows(x, out, is_maximum)
    return out


def gather_rows(backend: Backend, source: Buffer, rows: Integers) -> Buffer:
    """These rows of `source`, in order. Row -1 is zeros."""
    out = backend.empty((len(rows), source.shape[1]))
    backend.copy_rows(Columns.of(source), stage_rows(backend, rows), Columns.of(out), None)
    return out


def project(
    run: OpContext, x: Buffer, weight: Parameter, bias: Parameter | None, out: Buffer, epilogue: Epilogue
) -> Backward:
    """out = epilogue(x · weightᵀ + bias). Returns its backward pass."""
    run.watch(weight, bias)  # first, so that it is known which gradients will be wanted
    return run.projections.suiting(weight).linear(x, weight, bias, out, epilogue)


def pass_back(backend: Backend, backward: Backward, dy: Buffer, width: int, into: Gradient) -> None:
    """Run a projection's backward pass. The gradient that its input has so far joins in as the residual."""
    dx = backend.empty((dy.shape[0], width))
    backward(dy, dx, Epilogue(residual=into.value))
    into.value = dx
