"""The output projection and the loss as one op, so that all the logits never exist at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbaformer.core.activity import announce
from numbaformer.core.layout import Integers, stage_rows
from numbaformer.core.loss import Loss, Term
from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Columns, Epilogue
from numbaformer.ops.common import check_projection, gather_rows


@op
def cross_entropy(
    x: Tensor,
    weight: Parameter | None,
    bias: Parameter | None,
    targets: Tokens,
    *,
    label_smoothing: float = 0.0,
    total: int | None = None,
    class_weights: Sequence[float] | None = None,
) -> Loss:
    """The mean loss of the logits `x · weightᵀ + bias`, or with no weight of x, with a target for each row.

    In gradient accumulation, `total` is the count of targets in all the update's batches.
    A row's loss is multiplied by the entry of `class_weights` for its target.
    """
    if weight is None and bias is not None:
        raise InputError("cross_entropy takes a bias only with a weight")
    classes = x.width if weight is None else check_projection(x, x.width, weight, bias)
    scale = check_targets(x, targets, classes, label_smoothing, total)
    groups = [Group(None, targets.indices.values, scale)]
    if class_weights is not None:
        if len(class_weights) != classes or not all(0 <= each < np.inf for each in class_weights):
            raise InputError(f"class_weights must be {classes} numbers of at least 0, not {class_weights}")
        groups, row_weights = [], np.asarray(class_weights)[targets.ids]
        for each in np.unique(row_weights):
            rows = np.flatnonzero(row_weights == each)
            groups.append(Group(rows, stage_rows(x.run.backend, targets.ids[rows]), scale * float(each)))
    x.run.watch(weight, bias)
    return Loss({CrossEntropy(x, weight, bias, label_smoothing, groups): 1.0})


def check_targets(x: Tensor, targets: Tokens, classes: int, smoothing: float, total: int | None) -> float:
    """Returns what each row's loss is multiplied by."""
    if targets.run.backend is not x.run.backend or len(targets.ids) != x.layout.tokens:
        raise InputError(f"{x.layout.tokens} rows need as many targets of their run, not {len(targets.ids)}")
    targets.check_below(classes, "target", "the model's outputs")
    if not 0 <= smoothing < 1:
        raise InputError(f"label_smoothing must be at least 0 and below 1, not {smoothing}")
    return 1 / max(1, x.layout.tokens if total is None else total)


class Group(NamedTuple):
    """Rows whose losses count equally, so that one launch serves them. None stands for all the rows."""

    rows: Integers | None
    targets: Buffer
    scale: float


class CrossEntropy(Term):
    """In training the work waits for the backward pass, which needs the logits too."""

    def __init__(
        self,
        x: Tensor,
        weight: Parameter | None,
        bias: Parameter | None,
        smoothing: float,
        groups: list[Group],
    ) -> None:
        super().__init__(x.run, [], None)
        self._x, self._gradient = x.data, x.gradient
        self._projections = x.run.projections
        self._weight, self._bias, self._smoothing, self._groups = weight, bias, smoothing, groups
        if self.run is None:
            self._compute(None, 1.0)
            del self._x

    def __float__(self) -> float:
        if self._groups and not self.parts:
            self._compute(None, 1.0)
        return super().__float__()

    def start_backward(self, factor: float) -> None:
        announce("cross_entropy", "forward and backward")
        dx = self.backend.empty(self._x.shape)
        self._compute(dx, factor)
        self._gradient.add(self.backend, dx)
        del self._x, self._gradient  # the pool can lend them to the rest of the pass

    def _compute(self, dx: Buffer | None, factor: float) -> None:
        backend, self.parts = self.backend, []
        for rows, targets, scale in self._groups:
            x = self._x if rows is None else gather_rows(backend, self._x, rows)
            own_dx = dx if rows is None or dx is None else backend.empty(x.shape)
            losses = backend.empty((x.shape[0],), np.float32)
            arguments = targets, self._smoothing, scale * factor, losses
            if self._weight is not None:
                projections = self._projections.suiting(self._weight)
                projections.cross_entropy(x, self._weight, self._bias, *arguments, own_dx)
            else:
                logits = backend.empty(x.shape) if own_dx is None else own_dx
                backend.elementwise(x, logits, Epilogue())
                backend.softmax_loss(logits, *arguments, dx is not None)
            if rows is not None and dx is not None:
                backend.copy_rows(Columns.of(own_dx), None, Columns.of(dx), stage_rows(backend, rows))
            self.parts.append((losses, scale))
