"""An encoder with a label for each token."""

from collections.abc import Sequence

import numpy as np

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.models.encoder import TokenPredictor, check_labels


class Tagger(TokenPredictor):
    def __init__(self, config: nn.Config, labels: Sequence[str], seed: int = 0) -> None:
        self.labels, rng = check_labels(labels), np.random.default_rng(seed)
        super().__init__(config, rng)
        self.head = nn.Linear(config.width, len(labels), rng)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(ops.dropout(hidden, self.config.tagger_dropout))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequences,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        hidden, labels = self.encode_scored(run.tokens(inputs, "inputs"), targets)
        hidden, head = ops.dropout(hidden, self.config.tagger_dropout), self.head
        return ops.cross_entropy(
            hidden, head.weight, head.bias, labels, label_smoothing=label_smoothing, total=total
        )
