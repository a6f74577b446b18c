"""The layers that bring each token's features to one scale."""

import numpy as np

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor


class LayerNorm(Module):
    def __init__(self, width: int, eps: float = 1e-5, bias: bool = True) -> None:
        self.weight, self.eps = Parameter(np.ones(width)), eps
        self.bias = Parameter(np.zeros(width)) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps)


class RMSNorm(Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight, self.eps = Parameter(np.ones(width)), eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps)
