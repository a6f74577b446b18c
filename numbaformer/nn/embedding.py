"""From ids or rows of floats to embeddings, and the ways to tell a model where a token stands."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Inputs, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.nn.linear import Layer, Linear, project


class TokenEmbedding(Module):
    """A token's embedding plus its positional encoding. BERT adds its segment's, and normalises the sum."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        rng: Generator,
        *,
        scale: float = 1.0,
        positions: Parameter | None = None,  # [max_length, width]. RoPE enters in attention instead
        segments: int = 0,
        norm: Layer | None = None,
        dropout: float = 0.0,
    ) -> None:
        shape = vocab_size, width
        self.table = Parameter.drawn(
            shape, rng, lambda: rng.standard_normal(shape, np.float32) / (2 * width**0.5)
        )
        self.table.is_table = True
        self.positions = positions
        self.segments = Parameter.zeros(segments, width) if segments else None
        self.scale, self.norm, self.dropout = scale, norm, dropout

    def __call__(self, tokens: Tokens) -> Tensor:
        if self.segments is None and self.norm is None:
            return ops.embed(tokens, self.table, self.positions, scale=self.scale, dropout=self.dropout)
        x = ops.embed(tokens, self.table, self.positions, scale=self.scale)
        if self.segments is not None:
            x = ops.add(x, ops.embed_segments(tokens, self.segments))
        return ops.dropout(x if self.norm is None else self.norm(x), self.dropout)


class RowEmbedding(Module):
    """A row of floats, such as a picture's patch or a sound's frame, projected and given its position."""

    def __init__(
        self,
        input_width: int,
        width: int,
        rng: Generator,
        *,
        positions: Parameter | None = None,  # [max_length, width]
        norm: Layer | None = None,
        dropout: float = 0.0,
    ) -> None:
        self.projection: Layer = Linear(input_width, width, rng)
        self.input_width, self.positions, self.norm, self.dropout = input_width, positions, norm, dropout

    def __call__(self, rows: Inputs) -> Tensor:
        rows = self.checked(rows)
        positions = None if self.positions is None else ops.embed_positions(rows, self.positions)
        x = project(self.projection, rows, 0.0, positions)
        return ops.dropout(x if self.norm is None else self.norm(x), self.dropout)

    def checked(self, rows: Inputs) -> Tensor:
        if not isinstance(rows, Tensor) or rows.width != self.input_width:
            found = f"rows of {rows.width}" if isinstance(rows, Tensor) else "token ids"
            raise InputError(f"this model reads rows of {self.input_width} floats, not {found}")
        return rows


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """Features 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / width)."""
    features = np.arange(width)
    angles = np.arange(length)[:, None] / 10000 ** (features // 2 * 2 / width)
    return np.where(features % 2 == 0, np.sin(angles), np.cos(angles))


def distance_buckets(count: int, reach: int, both_ways: bool) -> NDArray[np.int64]:
    """T5's, for a `PositionBias`. Half are for one distance each, and the others widen up to `reach`."""
    offsets = np.arange(-reach, reach + 1)  # how far the key lies after the query
    distances = abs(offsets) if both_ways else np.maximum(-offsets, 0)
    per_side = count // 2 if both_ways else count
    exact = per_side // 2
    # In float32, as the checkpoints were trained: some distances lie just on an edge.
    spread = np.log(np.float32(distances.clip(exact) / exact)) / np.float32(np.log(reach / exact))
    far = exact + (spread * np.float32(per_side - exact)).astype(np.int64)
    buckets = np.where(distances < exact, distances, np.minimum(far, per_side - 1))
    if both_ways:
        buckets[offsets > 0] += per_side
    return buckets
