"""The layers of a Transformer. Each draws its first weights from the generator that it is given."""

import numpy as np
from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Constant, Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.nn.config import Config
from numbaformer.nn.embedding import rotations


class Linear(Module):
    """`[tokens, inputs]` to `[tokens, outputs]`, starting from small uniform weights, as in PyTorch."""

    def __init__(self, inputs: int, outputs: int, rng: Generator, bias: bool = True) -> None:
        bound = inputs**-0.5
        self.weight = Parameter((2 * rng.random((outputs, inputs), np.float32) - 1) * bound)
        self.bias = Parameter(np.zeros(outputs)) if bias else None

    def __call__(self, x: Tensor, dropout: float = 0.0, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, dropout=dropout, residual=residual)


class SelfAttention(Module):
    """Each token gathers from the tokens of its own sequence. Layers may share one `table` of rotations."""

    def __init__(
        self, config: Config, rng: Generator, causal: bool = False, table: Constant | None = None
    ) -> None:
        self.config, self.causal = config, causal
        self.query_key_value = Linear(config.width, config.width + 2 * config.key_width, rng, config.bias)
        self.output = Linear(config.width, config.width, rng, config.bias)
        self.rotations: Constant | None = None
        if config.positions == "rotary":
            self.rotations = table or rotations(config.max_length, config.head_size, config.rotary_base)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        config, qkv = self.config, self.query_key_value(x)
        if self.rotations is not None:
            qkv = ops.rotate(qkv, self.rotations, heads=config.heads + (config.key_heads or config.heads))
        gathered = ops.self_attention(
            qkv,
            heads=config.heads,
            key_heads=config.key_heads,
            causal=self.causal,
            window=config.window,
            dropout=config.attention_dropout,
        )
        return self.output(gathered, config.dropout if config.drop_attention_output else 0.0, residual)


class CrossAttention(Module):
    """Each token gathers from the encoder's output for its sequence."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.config = config
        self.query = Linear(config.width, config.width, rng, config.bias)
        self.key_value = Linear(config.width, 2 * config.key_width, rng, config.bias)
        self.output = Linear(config.width, config.width, rng, config.bias)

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
        return self.output(gathered, config.dropout if config.drop_attention_output else 0.0, residual)


class FeedForward(Module):
    """The same two-layer network, applied to each token by itself."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.config, self.gated = config, config.activation == "swiglu"
        self.expand = Linear(config.width, config.ffn_width * (2 if self.gated else 1), rng, config.bias)
        self.contract = Linear(config.ffn_width, config.width, rng, config.bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.gated:
            return self.contract(ops.swiglu(self.expand(x)), self.config.dropout, residual)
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
