"""An encoder with a label for each sequence."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Integers, Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.models.base import TRANSFORMER, Backbone, Predictor, check_paired
from numbaformer.models.encoder import Encoder, check_labels


class Classifier(Encoder, Predictor):
    """Pools the tokens' embeddings to one a sequence. `class_weights`, if set, multiply each label's loss."""

    output_name = "logits"
    class_weights: Sequence[float] | None = None

    def __init__(
        self,
        config: nn.Config,
        labels: Sequence[str],
        seed: int | Generator = 0,
        backbone: Backbone = TRANSFORMER,
    ) -> None:
        self.labels, rng = check_labels(labels), np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.pooler = nn.Linear(config.width, config.width, rng) if config.pooler else None
        self.head = nn.Linear(config.width, len(labels), rng)

    def _features(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[sequences, width]`."""
        config = self.config
        x = ops.pool(hidden, config.pooling)
        if self.pooler and config.pooler:
            x = ops.activate(self.pooler(ops.dropout(x, config.pooler_dropout)), config.pooler)
        return ops.dropout(x, config.classifier_dropout)

    def _last_layer(self) -> nn.Layer:
        return self.head

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.logits(self.encode(tokens))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequence[int] | Integers,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        tokens = run.tokens(inputs, "inputs")
        check_paired(inputs, targets)
        labels = Tokens(run, tokens.layout.pooled, pack([targets], "[targets]")[0])
        return self.cross_entropy(
            self.encode(tokens),
            labels,
            label_smoothing=label_smoothing,
            total=total,
            class_weights=self.class_weights,
        )

    def count_targets(self, inputs: Sequences, targets: Sequence[int] | Integers) -> int:
        return len(inputs)
