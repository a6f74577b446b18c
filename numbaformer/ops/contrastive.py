"""The loss that trains an embedder: each query must pick its match from among the candidates (InfoNCE)."""

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.loss import Loss, Term
from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import MULTIPLY, Epilogue
from numbaformer.ops.common import EXCLUDED, compute


@op
def contrastive(
    queries: Tensor,
    candidates: Tensor,
    matches: ArrayLike,
    excluded: ArrayLike | None = None,
    *,
    scale: float = 20.0,
    total: int | None = None,
) -> Loss:
    """The mean cross-entropy of the logits `scale · queries · candidatesᵀ`, with `matches` as the targets.

    `excluded[i, j]` says that candidate j is no negative for query i, as when it is a second right answer.
    """
    if not isinstance(candidates, Tensor) or candidates.run is not queries.run:
        raise InputError("the candidates must be a tensor of the queries' run")
    shape, targets = (queries.layout.tokens, candidates.layout.tokens), np.asarray(matches)
    if candidates.width != queries.width or not all(shape):
        raise InputError(f"queries of shape {queries.shape} cannot be matched with {candidates.shape}")
    if targets.shape != shape[:1] or targets.dtype.kind not in "iu":
        raise InputError(f"{shape[0]} queries need as many whole numbers as their matches")
    is_outside = (targets < 0) | (targets >= shape[1])
    if is_outside.any():
        row = is_outside.argmax()
        raise InputError(f"query {row} has the match {targets[row]}, but there are {shape[1]} candidates")
    mask = np.zeros(shape, bool) if excluded is None else np.array(excluded, bool)
    if mask.shape != shape:
        raise InputError(f"excluded must have the shape {shape}, not {mask.shape}")
    mask[np.arange(shape[0]), targets] = False

    # The candidates stand in for the weight of a linear layer, whose three GEMMs do the work.
    backend, of_queries, of_candidates = queries.run.backend, queries.gradient, candidates.gradient
    weight = Parameter(candidates.numpy())
    weight.move(backend.device, weight.allocate(backend.device), weight.allocate(backend.device))
    scaled = compute(backend, MULTIPLY, queries.data, float(scale))
    logits, losses = backend.empty(shape), backend.empty(targets.shape, np.float32)
    added = backend.upload(mask * np.float32(EXCLUDED))
    backend.linear(scaled, weight, None, logits, Epilogue(residual=added))
    share = 1 / max(1, shape[0] if total is None else total)
    backend.softmax_loss(logits, backend.stage(targets.astype(np.int32)), 0.0, share, losses, True)

    def backward(factor: float) -> None:
        dlogits = compute(backend, MULTIPLY, logits, factor)  # the kernel has left the gradient there
        dscaled = backend.empty(scaled.shape)
        backend.linear_input_gradient(dlogits, weight, dscaled, Epilogue())
        backend.linear_weight_gradient(dlogits, scaled, weight, None)
        of_queries.add(backend, compute(backend, MULTIPLY, dscaled, float(scale)))
        of_candidates.add(backend, backend.upload(weight.gradient()))

    return Loss({Term(queries.run, [(losses, share)], backward): 1.0})
