"""A Transformer block, and a stack of them."""

from collections.abc import Callable

from numpy.random import Generator

from numbaformer.core.module import Constant, Module
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.nn.config import Config
from numbaformer.nn.embedding import rotations
from numbaformer.nn.layers import CrossAttention, FeedForward, SelfAttention
from numbaformer.nn.norms import make_norm

Layer = Callable[..., Tensor]


class Residual(Module):
    """A block whose layers each add to their input, with a norm before the layer or after the sum."""

    pre_norm: bool

    def add_and_norm(self, layer: Layer, norm: Layer, x: Tensor, *more: Tensor) -> Tensor:
        if self.pre_norm:
            return layer(norm(x), *more, residual=x)
        return norm(layer(x, *more, residual=x))


class Block(Residual):
    """Self-attention, attention to a memory if `cross`, and the feed-forward network."""

    def __init__(
        self,
        config: Config,
        rng: Generator,
        causal: bool = False,
        cross: bool = False,
        table: Constant | None = None,
    ) -> None:
        self.pre_norm, self.cross = config.norm == "pre", cross
        self.attention, self.attention_norm = SelfAttention(config, rng, causal, table), make_norm(config)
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


class Stack(Module):
    """Blocks in turn. `blocks` is a plain list: any module with a block's call may stand in it."""

    def __init__(
        self, config: Config, layers: int, rng: Generator, causal: bool = False, cross: bool = False
    ) -> None:
        rotary = config.positions == "rotary"
        table = rotations(config.max_length, config.head_size, config.rotary_base) if rotary else None
        self.blocks: list[Layer] = [Block(config, rng, causal, cross, table) for _ in range(layers)]
        self.norm = make_norm(config) if config.norm == "pre" else None

    def __call__(self, x: Tensor, *memory: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, *memory)
        return x if self.norm is None else self.norm(x)
