"""An encoder that predicts hidden tokens from those round them, as BERT is pre-trained to."""

import numpy as np

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.module import Parameter
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.models.base import output_projection
from numbaformer.models.encoder import TokenPredictor


class MaskedLanguageModel(TokenPredictor):
    """The caller hides tokens in the inputs, and gives what they were as the targets."""

    def __init__(self, config: nn.Config, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        super().__init__(config, rng)
        self.transform = nn.Linear(config.width, config.width, rng)
        self.transform_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.output = output_projection(config, self.embedding, rng)
        self.output_bias = Parameter(np.zeros(config.vocab_size))

    def prepare(self, hidden: Tensor) -> Tensor:
        activation = "gelu" if self.config.activation == "swiglu" else self.config.activation
        return self.transform_norm(ops.activate(self.transform(hidden), activation))

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(self.prepare(hidden), self.output, self.output_bias)

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequences,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        hidden, answers = self.encode_scored(run.tokens(inputs, "inputs"), targets)
        projection = self.output, self.output_bias
        return ops.cross_entropy(
            self.prepare(hidden), *projection, answers, label_smoothing=label_smoothing, total=total
        )
