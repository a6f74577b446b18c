"""LoRA (Hu and others, 2021): a frozen linear layer, plus a trained update of low rank."""

from collections.abc import Iterator, Sequence

from numpy.random import Generator

from numbaformer import ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.nn.linear import Linear

ALPHA_PER_RANK = 2  # the update is multiplied by alpha / rank


class LoRA(Module):
    """base(x) + 2 · x · Aᵀ · Bᵀ. B starts at 0, so training starts from the base layer.

    A fused layer, such as the one for queries, keys and values, has an A and a B for each of its `parts`.
    """

    fuses_epilogue = True

    def __init__(self, base: Linear, rank: int, rng: Generator, parts: Sequence[int] = ()) -> None:
        outputs, inputs = base.weight.shape
        self.base, self.rank = base, rank
        self.up = [Parameter.zeros(rows, rank) for rows in parts or [outputs]]  # B
        self.down = Linear(inputs, rank * len(self.up), rng, bias=False).weight  # every A, for one GEMM

    def __call__(self, x: Tensor, dropout: float = 0.0, residual: Tensor | None = None) -> Tensor:
        low, rank = ops.linear(x, self.down) * ALPHA_PER_RANK, self.rank
        if len(self.up) == 1 and not dropout:  # each GEMM adds what came before it
            return self.base(x, residual=ops.linear(low, self.up[0], residual=residual))
        updates = [ops.linear(low[..., i * rank : (i + 1) * rank], up) for i, up in enumerate(self.up)]
        out = ops.dropout(self.base(x, residual=ops.concatenate(*updates)), dropout)
        return out if residual is None else ops.add(out, residual)


def linear_layers(module: object, name: str) -> Iterator[tuple[str, Module, str]]:
    """Each `Linear` or `LoRA` within a module: its dotted name, the module that holds it, and its key."""
    if isinstance(module, list):
        for index, item in enumerate(module):
            yield from linear_layers(item, f"{name}.{index}")
    elif isinstance(module, Module):
        for key, child in list(vars(module).items()):
            if type(child) in (Linear, LoRA):
                yield f"{name}.{key}", module, key
            else:
                yield from linear_layers(child, f"{name}.{key}")
