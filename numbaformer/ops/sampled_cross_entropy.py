"""`cross_entropy` over a sample of the vocabulary, so that training skips most of the output projection."""

import numpy as np

from numbaformer.core.candidates import Candidates
from numbaformer.core.loss import Loss
from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import Buffer, Columns
from numbaformer.ops.common import check_projection, gather_rows
from numbaformer.ops.cross_entropy import CrossEntropy, Group, check_targets


@op
def sampled_cross_entropy(
    x: Tensor,
    weight: Parameter,
    targets: Tokens,
    candidates: Candidates,
    *,
    label_smoothing: float = 0.0,
    total: int | None = None,
) -> Loss:
    """The loss of the logits `x · weight[ids]ᵀ - log(probabilities)`. Smoothing is over the candidates."""
    classes, ids = check_projection(x, x.width, weight, None), candidates.ids
    scale = check_targets(x, targets, classes, label_smoothing, total)
    if not len(ids) or ids[0] < 0 or ids[-1] >= classes or (np.diff(ids) <= 0).any():
        raise InputError(f"candidates must be distinct ids below {classes}, in ascending order")
    places = np.full(classes, -1, np.int32)
    places[ids] = np.arange(len(ids))
    if (places[targets.ids] < 0).any() or candidates.probabilities.shape != ids.shape:
        raise InputError("every target must be a candidate, and every candidate have a probability")
    weight.unpack()
    x.run.watch(weight)
    group = Group(None, x.run.backend.stage(places[targets.ids]), scale)
    return Loss({_Sampled(x, weight, candidates, label_smoothing, group): 1.0})


class _Sampled(CrossEntropy):
    """The kernels see the candidates' rows of the weight, and of its gradient, as a small weight."""

    def __init__(
        self, x: Tensor, whole: Parameter, candidates: Candidates, smoothing: float, group: Group
    ) -> None:
        self._whole, self._ids, self._exact = whole, candidates.ids, get_backend(whole.device)
        corrections = self._exact.stage(-np.log(candidates.probabilities).astype(np.float32))
        rows = gather_rows(self._exact, whole.data, self._ids)
        weight, bias = (Parameter.over(whole.device, values) for values in (rows, corrections))
        super().__init__(x, weight, bias, smoothing, [group])

    def _compute(self, dx: Buffer | None, factor: float) -> None:
        exact, rows, gradient = self._exact, self._weight, self._whole.grad
        if dx is None or gradient is None or rows is None:
            return super()._compute(dx, factor)
        rows.grad = gather_rows(exact, gradient, self._ids)
        super()._compute(dx, factor)
        ids = exact.stage(self._ids.astype(np.int32))
        exact.copy_rows(Columns.of(rows.grad), None, Columns.of(gradient), ids)
        self._weight = self._bias = None  # a loss may be kept for long, and is not computed again
