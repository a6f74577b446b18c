"""An encoder that predicts hidden tokens from those round them, as BERT is pre-trained to."""

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.module import Parameter
from numbaformer.models.base import TRANSFORMER, Backbone, output_projection, with_vocabulary
from numbaformer.models.encoder import TokenPredictor


class MaskedLanguageModel(TokenPredictor):
    """The caller hides tokens in the inputs, and gives what they were as the targets."""

    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        rng = np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.pre_head = backbone.transform(config, rng)
        self.output = output_projection(config, with_vocabulary(self.embedding), rng)
        self.output_bias = Parameter(np.zeros(config.vocab_size))

    def _last_layer(self) -> nn.Layer:
        return nn.Linear.of(self.output, self.output_bias)
