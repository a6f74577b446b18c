"""All that mixed precision changes: the products of linear layers, and what is saved for going backward."""

from collections.abc import Callable
from typing import TypeAlias

from numbaformer.kernels.protocol import RELU, Backend, Buffer, Epilogue, Weight

# In int8 this many neighbours along k share a scale. With 32, scaling the sums makes GEMM a fifth slower.
MIXED_GROUP = 64
# AVX2 sums a group in 16 bits, as two strands: its even pairs and its odd pairs. These limits on the levels
# keep that exact, however each value is rounded, and every processor observes them.
PAIR_LEVELS = 126  # in the magnitudes of a pair together
STRAND_LEVELS = 175.3  # in a strand's length. Rounding adds at most √32, and 181² is under 2**15

Backward: TypeAlias = Callable[[Buffer, Buffer, Epilogue], None]
"""Given dy, dx and an epilogue: dx = epilogue(dy · weight). It adds to the weight's and the bias's `grad`."""


def has_gradient(weight: Weight | None) -> bool:
    return weight is not None and weight.grad is not None


class Projections:
    """They run in the back end's own precision."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def compile_ahead(self) -> None:
        """Start on the kernels of a training step."""
        self.backend.compile_ahead("forward", "backward")

    def suiting(self, *weights: Weight) -> "Projections":
        """Those with which to multiply by these weights."""
        return self

    def linear(
        self, x: Buffer, weight: Weight, bias: Weight | None, out: Buffer, epilogue: Epilogue
    ) -> Backward:
        """out = epilogue(x · weightᵀ + bias). The backward pass holds x only if a gradient needs it."""
        backend = self.backend
        backend.linear(x, weight, bias, out, epilogue)
        saved = x if has_gradient(weight) or has_gradient(bias) else None

        def backward(dy: Buffer, dx: Buffer, dx_epilogue: Epilogue) -> None:
            if saved is not None:
                backend.linear_weight_gradient(dy, saved, weight, bias)
            backend.linear_input_gradient(dy, weight, dx, dx_epilogue)

        return backward

    def room_for_activation(self, activation: int, hidden: Buffer) -> Buffer | None:
        """For what an activation saves for the backward pass. None if its output will do, as ReLU's does."""
        return None if activation == RELU else self.backend.empty(hidden.shape)

    def save(self, values: Buffer) -> Callable[[], Buffer]:
        """A function that gives the values to the backward pass, perhaps rounded."""
        return lambda: values

    def cross_entropy(
        self,
        x: Buffer,
        weight: Weight,
        bias: Weight | None,
        targets: Buffer,
        smoothing: float,
        scale: float,
        losses: Buffer,
        dx: Buffer | None,
    ) -> None:
        """The vocabulary's projection and its loss, as `Backend.cross_entropy` describes them."""
        self.backend.cross_entropy(x, weight, bias, targets, smoothing, scale, losses, dx)
