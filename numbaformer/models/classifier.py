"""An encoder with a label for each sequence, or with any number of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tokens
from numbaformer.errors import InputError
from numbaformer.models.base import TRANSFORMER, Backbone, check_paired
from numbaformer.models.encoder import SequencePredictor, check_labels


class Classifier(SequencePredictor):
    """A target is a label's index, or with `multi_label` a list of them.

    `class_weights`, if set, multiply each label's loss.
    """

    class_weights: Sequence[float] | None = None
    multi_label = False

    def __init__(
        self,
        config: nn.Config,
        labels: Sequence[str],
        seed: int | Generator = 0,
        backbone: Backbone = TRANSFORMER,
    ) -> None:
        self.labels = check_labels(labels)
        super().__init__(config, len(labels), seed, backbone)

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Any,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        tokens = run.tokens(inputs, "inputs")
        check_paired(inputs, targets)
        if self.multi_label:
            smoothed = multi_hot(targets, len(self.labels)) * (1 - label_smoothing) + label_smoothing / 2
            return ops.binary_cross_entropy(self(tokens), smoothed, total=total)
        labels = Tokens(run, tokens.layout.pooled, pack([targets], "[targets]")[0])
        return self.cross_entropy(
            self.encode(tokens),
            labels,
            label_smoothing=label_smoothing,
            total=total,
            class_weights=self.class_weights,
        )


def multi_hot(targets: Sequences, labels: int) -> NDArray[np.bool_]:
    """`[rows, labels]`, from each row's indices."""
    indices, counts = pack(targets, "targets")
    rows, flags = np.repeat(np.arange(len(counts)), counts), np.zeros((len(counts), labels), bool)
    for place in np.flatnonzero((indices < 0) | (indices >= labels))[:1]:
        raise InputError(f"row {rows[place]} has the label {indices[place]}, outside 0 to {labels - 1}")
    flags[rows, indices] = True
    return flags
