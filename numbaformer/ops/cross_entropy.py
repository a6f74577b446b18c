"""The output projection and the loss as one op, so that all the logits never exist at once."""

import numpy as np

from numbaformer.core.activity import announce
from numbaformer.core.module import Parameter
from numbaformer.core.run import Training, op
from numbaformer.core.tensor import Loss, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import check_projection


@op
def cross_entropy(
    x: Tensor,
    weight: Parameter,
    bias: Parameter | None,
    targets: Tokens,
    *,
    label_smoothing: float = 0.0,
    total: int | None = None,
) -> Loss:
    """The mean loss of the logits `x · weightᵀ + bias`, with a target for each row.

    When several batches make one update, `total` is the count of targets in them all.
    """
    classes = check_projection(x, x.width, weight, bias)
    if targets.run.backend is not x.run.backend or len(targets.ids) != x.layout.tokens:
        raise InputError(f"{x.layout.tokens} rows need as many targets of their run, not {len(targets.ids)}")
    targets.check_below(classes, "target", "the model's outputs")
    if not 0 <= label_smoothing < 1:
        raise InputError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}")
    scale = 1 / max(1, x.layout.tokens if total is None else total)
    return _CrossEntropy(x, weight, bias, targets.indices.values, label_smoothing, scale)


class _CrossEntropy(Loss):
    """In training the work waits for `backward`, which finds the gradients while the logits are at hand."""

    def __init__(
        self,
        x: Tensor,
        weight: Parameter,
        bias: Parameter | None,
        ids: Buffer,
        smoothing: float,
        scale: float,
    ) -> None:
        super().__init__(x.run.backend, [])
        self._x: Tensor | None = x
        self._operands, self._scale = (weight, bias, ids, smoothing, scale), scale
        if not x.run.training:
            self._compute(x, None)
            self._x = None

    def __float__(self) -> float:
        if not self.parts and self._x is not None:
            self._compute(self._x, None)
        return super().__float__()

    def backward(self) -> None:
        x, self._x = self._x, None
        if x is None or not isinstance(x.run, Training):
            return super().backward()
        announce("cross_entropy", "forward and backward")
        run, dx = x.run, self.backend.empty(x.data.shape)
        self._compute(x, dx)
        x.gradient.add(self.backend, dx)
        del x, dx  # the pool can lend them to the rest of the pass
        run.unwind()

    def _compute(self, x: Tensor, dx: Buffer | None) -> None:
        losses = self.backend.empty((x.layout.tokens,), np.float32)
        self.backend.cross_entropy(x.data, *self._operands, losses, dx)
        self.parts = [(losses, self._scale)]
