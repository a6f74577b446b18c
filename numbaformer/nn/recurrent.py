"""The recurrent networks that the Transformer replaced: a layer, and blocks that stand where its own do."""

import numpy as np
from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.nn.blocks import CrossAttention, FeedForward, Residual, Stack, make_norm
from numbaformer.nn.config import Config
from numbaformer.nn.linear import Layer, Linear, project
from numbaformer.ops.recur import count_gates


class Recurrent(Module):
    """An `lstm` or a simple `rnn`: `[tokens, inputs]` to `[tokens, units]` for each direction."""

    def __init__(
        self, inputs: int, units: int, rng: Generator, cell: str = "lstm", bidirectional: bool = False
    ) -> None:
        rows = count_gates(cell) * units
        bias = np.arange(rows) // units == 1  # 1 for an LSTM's forget gate, so that it starts by remembering
        self.cell = cell
        self.directions = [
            ops.RecurrentWeights(
                Linear(inputs, rows, rng).weight, Linear(units, rows, rng).weight, Parameter(bias)
            )
            for _ in range(2 if bidirectional else 1)
        ]
        for direction in self.directions:
            direction.state.is_matrix = False  # its kernel has a layout of its own

    def __call__(self, x: Tensor) -> Tensor:
        return ops.recur(x, self.directions, cell=self.cell)


class RecurrentBlock(Residual):
    """A recurrent layer of `ffn_width` units, half each way unless `causal`, projected back to the width."""

    def __init__(self, config: Config, rng: Generator, cell: str, causal: bool) -> None:
        directions = 1 if causal else 2
        units = max(1, config.ffn_width // directions)
        self.pre_norm, self.dropout = config.norm == "pre", config.dropout
        self.recurrent, self.norm = Recurrent(config.width, units, rng, cell, not causal), make_norm(config)
        self.output = Linear(directions * units, config.width, rng, config.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_and_norm(self.recur, self.norm, x)

    def recur(self, x: Tensor, residual: Tensor) -> Tensor:
        return project(self.output, self.recurrent(x), self.dropout, residual)


class AttendingBlock(Residual):
    """Joins the state with what it gathers from the memory, and mixes the two in a feed-forward network."""

    def __init__(self, config: Config, rng: Generator) -> None:
        self.pre_norm = config.norm == "pre"
        self.cross_attention, self.cross_norm = CrossAttention(config, rng), make_norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rng), make_norm(config)

    def __call__(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.add_and_norm(self.cross_attention, self.cross_norm, x, memory)
        return self.add_and_norm(self.feed_forward, self.feed_forward_norm, x)


class RecurrentStack(Module):
    """Recurrent blocks in turn and then, if `cross`, attention to a memory."""

    def __init__(self, config: Config, layers: int, rng: Generator, cell: str, causal: bool, cross: bool):
        self.blocks: list[Layer] = [RecurrentBlock(config, rng, cell, causal) for _ in range(layers)]
        self.attending = AttendingBlock(config, rng) if cross else None
        self.norm = make_norm(config) if config.norm == "pre" else None

    def __call__(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        for block in self.blocks:
            x = block(x)
        if self.attending is not None:
            if memory is None:
                raise InputError("a stack with cross-attention needs a memory")
            x = self.attending(x, memory)
        return x if self.norm is None else self.norm(x)


def make_stack(
    config: Config, layers: int, rng: Generator, causal: bool = False, cross: bool = False
) -> Stack | RecurrentStack:
    """The Transformer's blocks, or recurrent ones if the configuration names a cell."""
    if config.recurrence is None:
        return Stack(config, layers, rng, causal, cross)
    return RecurrentStack(config, layers, rng, config.recurrence, causal, cross)
