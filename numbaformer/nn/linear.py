"""The linear layer."""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor

Layer = Callable[..., Tensor]


class Linear(Module):
    """`[tokens, inputs]` to `[tokens, outputs]`, starting from small uniform weights, as in PyTorch."""

    fuses_epilogue = True

    def __init__(self, inputs: int, outputs: int, rng: Generator, bias: bool = True) -> None:
        shape, bound = (outputs, inputs), inputs**-0.5
        self.weight = Parameter.drawn(shape, rng, lambda: (2 * rng.random(shape, np.float32) - 1) * bound)
        self.weight.is_matrix = True
        self.bias = Parameter(np.zeros(outputs)) if bias else None

    @classmethod
    def of(cls, weight: Parameter, bias: Parameter | None = None) -> Self:
        """A layer over parameters that exist already, such as a tied embedding table."""
        layer = cls.__new__(cls)
        layer.weight, layer.bias = weight, bias
        return layer

    def __call__(self, x: Tensor, dropout: float = 0.0, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, dropout=dropout, residual=residual)


def project(layer: Layer, x: Tensor, dropout: float, residual: Tensor | None) -> Tensor:
    """dropout(layer(x)) + residual, which a plain `Linear` does in one GEMM.

    So does any class that sets `fuses_epilogue`. A subclass must set it again, since its call may differ.
    """
    if vars(type(layer)).get("fuses_epilogue"):
        return layer(x, dropout, residual)
    out = ops.dropout(layer(x), dropout)
    return out if residual is None else ops.add(out, residual)
