"""The losses of a model that gives one row of logits for each sequence."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.layout import Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tokens
from numbaformer.errors import InputError
from numbaformer.losses.base import LossFunction, UnlessOverridden, check_paired


def weighted(class_weights: Sequence[float]) -> LossFunction:
    """Cross-entropy, times the weight of the target. A target is a label's index."""
    return UnlessOverridden(partial(label_loss, class_weights=class_weights), class_weights=class_weights)


def multi_label() -> LossFunction:
    """Binary cross-entropy. A target is a list of labels' indices."""
    return UnlessOverridden(multi_label_loss, multi_label=True)


def label_loss(
    model: Any,
    run: Run,
    inputs: Sequences,
    targets: Any,
    label_smoothing: float,
    total: int | None,
    class_weights: Sequence[float] | None = None,
) -> Loss:
    batch = run.inputs(inputs, "inputs")
    check_paired(inputs, targets)
    indices, _ = pack([targets], "[targets]")
    labels = Tokens(run, batch.layout.pooled, indices)
    loss: Loss = model.cross_entropy(
        model.encode(batch), labels, label_smoothing=label_smoothing, total=total, class_weights=class_weights
    )
    return loss


def multi_label_loss(
    model: Any, run: Run, inputs: Sequences, targets: Any, label_smoothing: float, total: int | None
) -> Loss:
    batch = run.inputs(inputs, "inputs")
    check_paired(inputs, targets)
    smoothed = multi_hot(targets, len(model.labels)) * (1 - label_smoothing) + label_smoothing / 2
    return ops.binary_cross_entropy(model(batch), smoothed, total=total)


def relevance_loss(
    model: Any, run: Run, inputs: Sequences, targets: Any, label_smoothing: float, total: int | None
) -> Loss:
    """Binary cross-entropy of a single logit. A target is 1 for a pair that matches, and otherwise 0."""
    check_paired(inputs, targets)
    smoothed = np.reshape(targets, (-1, 1)) * (1 - label_smoothing) + label_smoothing / 2
    return ops.binary_cross_entropy(model(run.inputs(inputs, "inputs")), smoothed, total=total)


def multi_hot(targets: Sequences, labels: int) -> NDArray[np.bool_]:
    """`[rows, labels]`, from each row's indices."""
    indices, counts = pack(targets, "targets")
    rows = np.repeat(np.arange(len(counts)), counts)
    is_outside = (indices < 0) | (indices >= labels)
    if is_outside.any():
        place = is_outside.argmax()
        raise InputError(f"row {rows[place]} has the label {indices[place]}, outside 0 to {labels - 1}")
    flags = np.zeros((len(counts), labels), bool)
    flags[rows, indices] = True
    return flags
