"""RoPE, or rotary positional encoding (Su and others, 2021)."""

import numpy as np
from numpy.typing import ArrayLike

from numbaformer import ops
from numbaformer.core.module import Constant, Module, Parameter
from numbaformer.core.tensor import Tensor


class RoPE(Module):
    """Turns each query and key by the angles that `table` has for its position. Layers may share one."""

    def __init__(self, table: Parameter) -> None:
        self.table = table

    def __call__(self, qkv: Tensor, heads: int) -> Tensor:
        """`heads` counts those of the queries and of the keys, which come first in `qkv`."""
        return ops.rotate(qkv, self.table, heads=heads)


def rotations(length: int, head_size: int, base: float = 10000.0, scaling: ArrayLike = 1.0) -> Constant:
    """RoPE's table. Pair i of a head turns by position / (scaling · base^(2i / head_size))."""
    # Each step is rounded to float32, as it was when the checkpoints were trained.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / periods / np.asarray(scaling, np.float32)
    angles = (np.arange(length, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
    return Constant(np.hstack([np.cos(angles), np.sin(angles)]))
