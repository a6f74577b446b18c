"""The layers of a Transformer. Each draws its first weights from the generator that it is given."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.module import Constant, Module, Parameter
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.nn.config import Config


class Linear(Module):
    """`[tokens, inputs]` to `[tokens, outputs]`, starting from Glorot's uniform weights."""

    def __init__(self, inputs: int, outputs: int, rng: Generator, bias: bool = True) -> None:
        bound = (6 / (inputs + outputs)) ** 0.5
        self.weight = Parameter((2 * rng.random((outputs, inputs), np.float32) - 1) * bound)
        self.bias = Parameter(np.zeros(outputs)) if bias else None

    def __call__(self, x: Tensor, dropout: float = 0.0, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, dropout=dropout, residual=residual)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight, self.bias, self.eps = Parameter(np.ones(width)), Parameter(np.zeros(width)), eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps)


class Embedding(Module):
    """A token's vector, scaled up to unit variance, plus the vector of its position."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.scale, self.dropout = config.width**0.5, config.dropout
        self.table = Parameter(
            rng.standard_normal((config.vocab_size, config.width), np.float32) / self.scale
        )
        # Learned positions start from the sinusoids too, which are as large as the tokens' vectors.
        kind = Parameter if config.positions == "learned" else Constant
        self.positions = kind(sinusoids(config.max_length, config.width))

    def __call__(self, tokens: Tokens) -> Tensor:
        return ops.embed(tokens, self.table, self.positions, scale=self.scale, dropout=self.dropout)


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """Features 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / width)."""
    features = np.arange(width)
    angles = np.arange(length)[:, None] / 10000 ** (features // 2 * 2 / width)
    return np.where(features % 2 == 0, np.sin(angles), np.cos(angles))


class SelfAttention(Module):
    """Each token gathers from the tokens of its own sequence."""

    def __init__(self, config: Config, rng: Generator, causal: bool = False) -> None:
        self.config, self.causal = config, causal
        self.query_key_value = Linear(config.width, config.width + 2 * config.key_width, rng)
        self.output = Linear(config.width, config.width, rng)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        config = self.config
        gathered = ops.self_attention(
            self.query_key_value(x),
            heads=config.heads,
            key_heads=config.key_heads,
            causal=self.causal,
            window=config.window,
            dropout=config.attention_dropout,
        )
        return self.output(gathered, config.dropout, residual)


class CrossAttention(Module):
    """Each token gathers from the encoder's output for its sequence."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.config = config
        self.query = Linear(config.width, config.width, rng)
        self.key_value = Linear(config.width, 2 * config.key_width, rng)
        self.output = Linear(config.width, config.width, rng)

    def __call__(self, x: Tensor, memory: Tensor, residual: Tensor | None = None) -> Tensor:
        config, pairs = self.config, self.key_value
        gathered = ops.cross_attention(
            self.query(x),
            memory,
            pairs.weight,
            pairs.bias,
            heads=config.heads,
            dropout=config.attention_dropout,
        )
        return self.output(gathered, config.dropout, residual)


class FeedForward(Module):
    """The same two-layer network, applied to each token by itself."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.config = config
        self.expand = Linear(config.width, config.ffn_width, rng)
        self.contract = Linear(config.ffn_width, config.width, rng)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.feed_forward(
            x,
            self.expand.weight,
            self.expand.bias,
            self.contract.weight,
            self.contract.bias,
            activation=self.config.activation,
            dropout=self.config.dropout,
            residual=residual,
        )
