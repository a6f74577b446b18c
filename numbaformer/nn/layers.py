"""Attention and the feed-forward network. Any module may stand in for one of their children."""

from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.kernels.protocol import ACTIVATIONS
from numbaformer.nn.config import GATED
from numbaformer.nn.linear import Layer, Linear, project
from numbaformer.nn.rope import RoPE


class MultiHeadAttention(Module):
    """Each token gathers from the tokens of its own sequence. `rotations` is a `RoPE`, or its table."""

    def __init__(
        self,
        width: int,
        heads: int,
        rng: Generator,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        bias: bool = True,
        causal: bool = False,
        window: int | None = None,
        rotations: Layer | Parameter | None = None,
        scale: float | None = None,
        position_bias: ops.PositionBias | None = None,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        self.heads, self.key_heads, size = heads, key_heads or heads, head_size or width // heads
        self.query_key_value: Layer = Linear(width, (heads + 2 * self.key_heads) * size, rng, bias)
        self.output: Layer = Linear(heads * size, width, rng, bias)
        self.query_key_norm: Layer | None = None
        self.rope = RoPE(rotations) if isinstance(rotations, Parameter) else rotations
        self.causal, self.window, self.scale = causal, window, scale
        self.position_bias, self.attention_dropout, self.dropout = position_bias, attention_dropout, dropout

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        qkv = self.query_key_value(x)
        if self.query_key_norm is not None:
            qkv = self.query_key_norm(qkv)
        if self.rope is not None:
            qkv = self.rope(qkv, self.heads + self.key_heads)
        gathered = ops.self_attention(
            qkv,
            heads=self.heads,
            key_heads=self.key_heads,
            causal=self.causal,
            window=self.window,
            scale=self.scale,
            bias=self.position_bias,
            dropout=self.attention_dropout,
        )
        return project(self.output, gathered, self.dropout, residual)


class EncoderDecoderAttention(Module):
    """Each token gathers from the encoder's output for its sequence."""

    def __init__(
        self,
        width: int,
        heads: int,
        rng: Generator,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        bias: bool = True,
        scale: float | None = None,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        self.heads, self.key_heads, size = heads, key_heads or heads, head_size or width // heads
        self.query: Layer = Linear(width, heads * size, rng, bias)
        self.key_value: Layer = Linear(width, 2 * self.key_heads * size, rng, bias)
        self.output: Layer = Linear(heads * size, width, rng, bias)
        self.scale, self.attention_dropout, self.dropout = scale, attention_dropout, dropout

    def __call__(self, x: Tensor, memory: Tensor, residual: Tensor | None = None) -> Tensor:
        gathered = ops.cross_attention(
            self.query(x),
            memory,
            self.key_value,
            heads=self.heads,
            key_heads=self.key_heads,
            scale=self.scale,
            dropout=self.attention_dropout,
        )
        return project(self.output, gathered, self.dropout, residual)


class MLP(Module):
    """The feed-forward network: the same two layers, applied to each token by itself."""

    def __init__(
        self,
        width: int,
        hidden: int,
        rng: Generator,
        activation: str,
        bias: bool = True,
        dropout: float = 0.0,
        activation_dropout: float = 0.0,
    ) -> None:
        self.expand: Layer = Linear(width, hidden * (2 if activation in GATED else 1), rng, bias)
        self.contract: Layer = Linear(hidden, width, rng, bias)
        self.activation, self.dropout, self.activation_dropout = activation, dropout, activation_dropout

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        expand, contract, activation = self.expand, self.contract, self.activation
        if type(expand) is Linear and type(contract) is Linear and activation in ACTIVATIONS:
            weights = expand.weight, expand.bias, contract.weight, contract.bias  # all fuses into two GEMMs
            return ops.feed_forward(
                x,
                *weights,
                activation=activation,
                activation_dropout=self.activation_dropout,
                dropout=self.dropout,
                residual=residual,
            )
        hidden = ops.dropout(self._activate(expand(x)), self.activation_dropout)
        return project(contract, hidden, self.dropout, residual)

    def _activate(self, z: Tensor) -> Tensor:
        """In a gated one, the first half of z's features are the gates of the second."""
        if self.activation == "swiglu":
            return ops.swiglu(z)
        if self.activation in GATED:
            half = z.width // 2
            return ops.activate(z[..., :half], GATED[self.activation]) * z[..., half:]
        return ops.activate(z, self.activation)
