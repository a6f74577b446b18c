"""The decoder-only Transformer."""

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.models.base import TRANSFORMER, Backbone, CausalLanguageModel, count_shifted, shift
from numbaformer.models.sizes import check_weights


class LanguageModel(CausalLanguageModel):
    """Predicts each token from those before it, with `decoder_layers` blocks."""

    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        check_weights(config, config.decoder_layers)
        rng = np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.decoder = backbone.decoder(config, rng, cross=False)

    def decode(self, tokens: Tokens) -> Tensor:
        """`[tokens, width]`, from which `logits` predicts each next token."""
        return self.decoder(self.embedding(tokens))

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.logits(self.decode(tokens))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: None = None,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        if targets is not None:
            raise InputError("a LanguageModel predicts its own inputs, so targets must be None")
        given, following = shift(run, inputs, "inputs")
        return self.cross_entropy(self.decode(given), following, label_smoothing=label_smoothing, total=total)

    def count_targets(self, inputs: Sequences, targets: None = None) -> int:
        return count_shifted(inputs, "inputs")
