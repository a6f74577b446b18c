"""The layers of an encoder's head that come before its last projection.

They are inline, so their weights have the short names that files hold, such as `pooler.weight`.
"""

import numpy as np
from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Constant, Module
from numbaformer.core.tensor import Tensor
from numbaformer.nn.config import GATED, Config
from numbaformer.nn.linear import Layer, Linear


class Transform(Module):
    """A linear layer, an activation and a norm, with which a masked language model's head begins."""

    is_inline = True

    def __init__(self, linear: Layer, activation: str, norm: Layer) -> None:
        self.transform, self.transform_norm = linear, norm
        self.activation = "gelu" if activation in GATED else activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.transform_norm(ops.activate(self.transform(x), self.activation))


class Pooler(Module):
    """`[tokens, width]` to `[sequences, width]`: pooling, and then any norm and hidden layer."""

    is_inline = True

    def __init__(self, config: Config, rng: Generator) -> None:
        self.pooling, self.activation, self.dropout = config.pooling, config.pooler, config.pooler_dropout
        self.unit_gain = Constant(np.ones(config.width)) if config.pooled_norm else None
        self.pooler: Layer | None = Linear(config.width, config.width, rng) if config.pooler else None

    def __call__(self, x: Tensor) -> Tensor:
        x = ops.pool(x, self.pooling)
        if self.unit_gain is not None:
            x = ops.layer_norm(x, self.unit_gain, eps=1e-12)
        if self.pooler and self.activation:
            x = ops.activate(self.pooler(ops.dropout(x, self.dropout)), self.activation)
        return x


class Head(Module):
    """Any pooler, any transform, and dropout. With no pooler it gives a row for each token."""

    is_inline = True

    def __init__(self, pool: Layer | None, transform: Layer | None, dropout: float) -> None:
        self.pool, self.transform, self.dropout = pool, transform, dropout

    def __call__(self, x: Tensor) -> Tensor:
        if self.pool is not None:
            x = self.pool(x)
        if self.transform is not None:
            x = self.transform(x)
        return ops.dropout(x, self.dropout)
