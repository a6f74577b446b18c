"""An encoder with a label for each token."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.tensor import Tensor
from numbaformer.models.base import TRANSFORMER, Backbone
from numbaformer.models.encoder import TokenPredictor, check_labels


class Tagger(TokenPredictor):
    def __init__(
        self,
        config: nn.Config,
        labels: Sequence[str],
        seed: int | Generator = 0,
        backbone: Backbone = TRANSFORMER,
    ) -> None:
        self.labels, rng = check_labels(labels), np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        if config.head_transform:
            self.transform, self.transform_norm = backbone.transform(config, rng)
        self.head = nn.Linear(config.width, len(labels), rng)

    def features(self, hidden: Tensor) -> Tensor:
        hidden = self._transformed(hidden) if self.config.head_transform else hidden
        return ops.dropout(hidden, self.config.tagger_dropout)

    def _last_layer(self) -> nn.Layer:
        return self.head
