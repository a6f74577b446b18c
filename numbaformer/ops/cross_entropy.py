"""The output projection and the loss as one op, so that all the logits never exist at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbaformer.core.activity import announce
from numbaformer.core.layout import Integers
from numbaformer.core.module import Parameter
from numbaformer.core.run import Training, op
from numbaformer.core.tensor import Loss, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns
from numbaformer.ops.common import check_projection, gather_rows


@op
def cross_entropy(
    x: Tensor,
    weight: Parameter,
    bias: Parameter | None,
    targets: Tokens,
    *,
    label_smoothing: float = 0.0,
    total: int | None = None,
    class_weights: Sequence[float] | None = None,
) -> Loss:
    """The mean loss of the logits `x · weightᵀ + bias`, with a target for each row.

    When several batches make one update, `total` is the count of targets in them all.
    A row's loss is multiplied by the entry of `class_weights` for its target.
    """
    classes = check_projection(x, x.width, weight, bias)
    if targets.run.backend is not x.run.backend or len(targets.ids) != x.layout.tokens:
        raise InputError(f"{x.layout.tokens} rows need as many targets of their run, not {len(targets.ids)}")
    targets.check_below(classes, "target", "the model's outputs")
    if not 0 <= label_smoothing < 1:
        raise InputError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}")
    x.run.watch(weight, bias)
    scale = 1 / max(1, x.layout.tokens if total is None else total)
    if class_weights is None:
        return _CrossEntropy(x, weight, bias, label_smoothing, [_Share(None, targets.indices.values, scale)])
    if len(class_weights) != classes or not all(0 <= each < np.inf for each in class_weights):
        raise InputError(f"class_weights must be {classes} numbers of at least 0, not {class_weights}")
    shares, row_weights = [], np.asarray(class_weights)[targets.ids]
    for each in np.unique(row_weights):
        rows = np.flatnonzero(row_weights == each)
        ids = x.run.backend.stage(targets.ids[rows].astype(np.int32))
        shares.append(_Share(rows, ids, scale * float(each)))
    return _CrossEntropy(x, weight, bias, label_smoothing, shares)


class _Share(NamedTuple):
    """Rows whose losses count equally, so that one launch serves them. None stands for all the rows."""

    rows: Integers | None
    targets: Buffer
    scale: float


class _CrossEntropy(Loss):
    """In training the work waits for `backward`, which finds the gradients while the logits are at hand."""

    def __init__(
        self,
        x: Tensor,
        weight: Parameter,
        bias: Parameter | None,
        smoothing: float,
        shares: list[_Share],
    ) -> None:
        super().__init__(x.run.backend, [])
        self._x: Tensor | None = x
        self._projection, self._smoothing, self._shares = (weight, bias), smoothing, shares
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
        backend, self.parts = self.backend, []
        for rows, targets, scale in self._shares:
            inputs = x.data if rows is None else gather_rows(backend, x.data, rows)
            dinputs = dx if rows is None or dx is None else backend.empty(inputs.shape)
            losses = backend.empty((inputs.shape[0],), np.float32)
            backend.cross_entropy(inputs, *self._projection, targets, self._smoothing, scale, losses, dinputs)
            if rows is not None and dx is not None:
                places = backend.stage(rows.astype(np.int32))
                backend.copy_rows(Columns(dinputs, 0, x.width), None, Columns(dx, 0, x.width), places)
            self.parts.append((losses, scale))
