"""The encoder-only Transformer, with a label for each sequence."""

from collections.abc import Sequence

import numpy as np

from numbaformer import nn, ops
from numbaformer.core.layout import Integers, Sequences, pack
from numbaformer.core.run import Run
from numbaformer.core.tensor import Loss, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.models.base import Model, check_paired


class Classifier(Model):
    """`encoder_layers` blocks, pooled to one vector a sequence, and a linear head."""

    def __init__(self, config: nn.Config, labels: Sequence[str], seed: int = 0) -> None:
        if isinstance(labels, str) or len(labels) < 2 or len(set(labels)) < len(labels):
            raise InputError(f"labels must be two or more different names, not {labels!r}")
        rng = np.random.default_rng(seed)
        self.config, self.labels = config, list(labels)
        self.embedding = nn.Embedding(config, rng)
        self.encoder = nn.Stack(config, config.encoder_layers, rng)
        self.head = nn.Linear(config.width, len(labels), rng)

    def summarise(self, tokens: Tokens) -> Tensor:
        """`[sequences, width]`."""
        return ops.pool(self.encoder(self.embedding(tokens)), self.config.pooling)

    def __call__(self, tokens: Tokens) -> Tensor:
        """Logits: `[sequences, labels]`."""
        return self.head(self.summarise(tokens))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequence[int] | Integers,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        tokens = run.packed_tokens(*pack(inputs, "inputs"))
        check_paired(inputs, targets)
        labels, head = Tokens(run, tokens.layout.pooled, pack([targets], "[targets]")[0]), self.head
        return ops.cross_entropy(
            self.summarise(tokens),
            head.weight,
            head.bias,
            labels,
            label_smoothing=label_smoothing,
            total=total,
        )

    def count_targets(self, inputs: Sequences, targets: Sequence[int] | Integers) -> int:
        return len(inputs)
