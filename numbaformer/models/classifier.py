"""An encoder with a label for each sequence."""

from collections.abc import Sequence

import numpy as np

from numbaformer import nn, ops
from numbaformer.core.layout import Integers, Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.models.base import check_paired
from numbaformer.models.encoder import Encoder, check_labels


class Classifier(Encoder):
    """Pools the tokens' vectors to one a sequence. `class_weights`, if set, multiply each label's loss."""

    output_name = "logits"
    class_weights: Sequence[float] | None = None

    def __init__(self, config: nn.Config, labels: Sequence[str], seed: int = 0) -> None:
        self.labels, rng = check_labels(labels), np.random.default_rng(seed)
        super().__init__(config, rng)
        self.pooler = nn.Linear(config.width, config.width, rng) if config.pooler else None
        self.head = nn.Linear(config.width, len(labels), rng)

    def summarise(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[sequences, width]`."""
        config = self.config
        x = ops.pool(hidden, config.pooling)
        if self.pooler and config.pooler:
            x = ops.activate(self.pooler(ops.dropout(x, config.pooler_dropout)), config.pooler)
        return ops.dropout(x, config.classifier_dropout)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[sequences, labels]`."""
        return self.head(self.summarise(hidden))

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
        labels, head = Tokens(run, tokens.layout.pooled, pack([targets], "[targets]")[0]), self.head
        return ops.cross_entropy(
            self.summarise(self.encode(tokens)),
            head.weight,
            head.bias,
            labels,
            label_smoothing=label_smoothing,
            total=total,
            class_weights=self.class_weights,
        )

    def count_targets(self, inputs: Sequences, targets: Sequence[int] | Integers) -> int:
        return len(inputs)
