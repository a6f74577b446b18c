"""An encoder with a number for each sequence, such as a rating or a reranker's relevance."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.losses.base import check_paired
from numbaformer.models.base import TRANSFORMER, Backbone
from numbaformer.models.encoder import SequencePredictor


class Scorer(SequencePredictor):
    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        super().__init__(config, 1, seed, backbone)

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequence[float],
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        check_paired(inputs, targets)
        scores = self(run.inputs(inputs, "inputs"))
        return ops.squared_error(scores, np.reshape(targets, (-1, 1)), total=total)
