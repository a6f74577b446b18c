"""An encoder with a label for each token."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.models.base import TRANSFORMER, Backbone
from numbaformer.models.encoder import TokenPredictor, check_labels


class Tagger(TokenPredictor):
    head: nn.Linear

    def __init__(
        self,
        config: nn.Config,
        labels: Sequence[str],
        seed: int | Generator = 0,
        backbone: Backbone = TRANSFORMER,
    ) -> None:
        self.labels, rng = check_labels(labels), np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.pre_head = backbone.token_head(config, rng)
        self.head = nn.Linear(config.width, len(labels), rng)
