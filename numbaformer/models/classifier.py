"""An encoder with a label for each sequence, or with any number of labels."""

from collections.abc import Sequence
from typing import Any

from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.losses.labels import label_loss, multi_label_loss
from numbaformer.models.base import TRANSFORMER, Backbone
from numbaformer.models.encoder import SequencePredictor, check_labels


class Classifier(SequencePredictor):
    """A target is a label's index."""

    class_weights: Sequence[float] | None = None  # setting them makes `losses.weighted` the model's own loss
    multi_label = False  # and setting this, `losses.multi_label`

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
        if self.multi_label:
            return multi_label_loss(self, run, inputs, targets, label_smoothing, total)
        return label_loss(self, run, inputs, targets, label_smoothing, total, self.class_weights)
