"""From ids to vectors, and the three ways to tell a model where a token stands."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.module import Constant, Module, Parameter
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.nn.config import Config
from numbaformer.nn.norms import make_norm


class Embedding(Module):
    """A token's vector plus that of its position. BERT adds one for its segment, and normalises the sum."""

    def __init__(self, config: Config, rng: Generator) -> None:
        width, root = config.width, config.width**0.5
        self.scale = root if config.scale_embeddings else 1.0
        self.dropout = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        self.table = Parameter(rng.standard_normal((config.vocab_size, width), np.float32) / (2 * root))
        self.positions: Parameter | None = None  # rotary positions enter in attention instead
        if config.positions in ("sinusoidal", "learned"):
            # Learned positions start from the sinusoids too, at about the size of the tokens' vectors.
            kind = Parameter if config.positions == "learned" else Constant
            self.positions = kind(sinusoids(config.max_length, width) * self.scale / root)
        self.segments = Parameter(np.zeros((config.segments, width))) if config.segments else None
        self.norm = make_norm(config) if config.embedding_norm else None

    def __call__(self, tokens: Tokens) -> Tensor:
        if self.segments is None and self.norm is None:
            return ops.embed(tokens, self.table, self.positions, scale=self.scale, dropout=self.dropout)
        x = ops.embed(tokens, self.table, self.positions, scale=self.scale)
        if self.segments is not None:
            x = ops.add(x, ops.embed_segments(tokens, self.segments))
        return ops.dropout(x if self.norm is None else self.norm(x), self.dropout)


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """Features 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / width)."""
    features = np.arange(width)
    angles = np.arange(length)[:, None] / 10000 ** (features // 2 * 2 / width)
    return np.where(features % 2 == 0, np.sin(angles), np.cos(angles))


def rotations(length: int, head_size: int, base: float = 10000.0) -> Constant:
    """The table of `ops.rotate`. Pair i of a head turns by position / base^(2i / head_size)."""
    angles = np.arange(length)[:, None] / base ** (np.arange(0, head_size, 2) / head_size)
    return Constant(np.hstack([np.cos(angles), np.sin(angles)]))
