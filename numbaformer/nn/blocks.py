"""Our own architectures: the layers, a block and a stack of blocks, as a `Config` describes them."""

import inspect
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Constant, Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.nn.config import Config
from numbaformer.nn.embedding import RowEmbedding, TokenEmbedding, sinusoids
from numbaformer.nn.layers import MLP, EncoderDecoderAttention, MultiHeadAttention
from numbaformer.nn.linear import Layer
from numbaformer.nn.norms import LayerNorm, RMSNorm
from numbaformer.nn.rope import RoPE, rotations


class Embedding(TokenEmbedding):
    def __init__(self, config: Config, rng: Generator) -> None:
        scale = config.width**0.5 if config.scale_embeddings else 1.0
        options = _embedding_options(config, scale)
        super().__init__(
            config.vocab_size, config.width, rng, scale=scale, segments=config.segments, **options
        )


def make_embedding(config: Config, rng: Generator) -> Embedding | RowEmbedding:
    """The layer that reads a model's inputs: ids, or rows of floats if it has an `input_width`."""
    if config.input_width is None:
        return Embedding(config, rng)
    return RowEmbedding(
        config.input_width, config.width, rng, **_embedding_options(config, config.width**0.5)
    )


class SelfAttention(MultiHeadAttention):
    def __init__(
        self, config: Config, rng: Generator, causal: bool = False, rope: RoPE | None = None
    ) -> None:
        rope = rope or _rope(config)
        super().__init__(rng=rng, causal=causal, window=config.window, rotations=rope, **_attention(config))


class CrossAttention(EncoderDecoderAttention):
    def __init__(self, config: Config, rng: Generator) -> None:
        super().__init__(rng=rng, **_attention(config))


class FeedForward(MLP):
    def __init__(self, config: Config, rng: Generator) -> None:
        super().__init__(
            config.width,
            config.ffn_width,
            rng,
            config.activation,
            config.bias,
            config.dropout,
            config.activation_dropout,
        )


class Residual(Module):
    """A block whose layers each add to their input, with a norm before the layer or after the sum."""

    pre_norm: bool

    def add_and_norm(self, layer: Layer, norm: Layer, x: Tensor, *memory: Tensor) -> Tensor:
        given = norm(x) if self.pre_norm else x
        if _takes_residual(type(layer).__call__ if isinstance(layer, Module) else layer):
            total = layer(given, *memory, residual=x)  # its last GEMM adds x
        else:
            total = ops.add(x, layer(given, *memory))
        return total if self.pre_norm else norm(total)


class Block(Residual):
    """Self-attention, attention to a memory if `cross`, and the feed-forward network."""

    def __init__(
        self,
        config: Config,
        rng: Generator,
        causal: bool = False,
        cross: bool = False,
        rope: RoPE | None = None,
    ) -> None:
        self.pre_norm, self.cross = config.norm == "pre", cross
        self.attention, self.attention_norm = SelfAttention(config, rng, causal, rope), make_norm(config)
        if cross:
            self.cross_attention, self.cross_norm = CrossAttention(config, rng), make_norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rng), make_norm(config)

    def __call__(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        x = self.add_and_norm(self.attention, self.attention_norm, x)
        if self.cross:
            if memory is None:
                raise InputError("a block with cross-attention needs a memory")
            x = self.add_and_norm(self.cross_attention, self.cross_norm, x, memory)
        return self.add_and_norm(self.feed_forward, self.feed_forward_norm, x)


class Sequential(Module):
    """Blocks in turn, and then any norm. `blocks` is a plain list, in which any module may stand."""

    def __init__(self, blocks: Iterable[Layer], norm: Layer | None = None) -> None:
        self.blocks, self.norm = list(blocks), norm

    def __call__(self, x: Tensor, *memory: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, *memory)
        return x if self.norm is None else self.norm(x)


class Stack(Sequential):
    def __init__(
        self, config: Config, layers: int, rng: Generator, causal: bool = False, cross: bool = False
    ) -> None:
        rope = _rope(config)
        blocks = [Block(config, rng, causal, cross, rope) for _ in range(layers)]
        super().__init__(blocks, make_norm(config) if config.norm == "pre" else None)


def make_norm(config: Config) -> LayerNorm | RMSNorm:
    return (RMSNorm if config.rms_norm else LayerNorm)(config.width, config.norm_eps)


def _embedding_options(config: Config, scale: float) -> dict[str, Any]:
    """Learned positions start from the sinusoids too. `scale` keeps them about as large as the embeddings."""
    if config.positions == "relative":
        raise InputError("relative positions are T5's: choose sinusoidal, learned or rotary")
    positions = None
    if kind := {"sinusoidal": Constant, "learned": Parameter}.get(config.positions):
        positions = kind(sinusoids(config.max_length, config.width) * scale / config.width**0.5)
    return {
        "positions": positions,
        "norm": make_norm(config) if config.embedding_norm else None,
        "dropout": config.dropout if config.embedding_dropout is None else config.embedding_dropout,
    }


def _rope(config: Config) -> RoPE | None:
    if config.positions != "rotary":
        return None
    return RoPE(rotations(config.max_length, config.head_size, config.rotary_base))


def _attention(config: Config) -> dict[str, Any]:
    names = "width", "heads", "key_heads", "head_size", "bias", "attention_dropout"
    dropout = config.dropout if config.drop_attention_output else 0.0
    return {"dropout": dropout, **{name: getattr(config, name) for name in names}}


@lru_cache(maxsize=32)
def _takes_residual(call: Layer) -> bool:
    return "residual" in inspect.signature(call).parameters
