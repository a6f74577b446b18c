"""The encoder-decoder Transformer."""

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.module import UNFILLED
from numbaformer.core.run import Run
from numbaformer.core.tensor import Inputs, Tensor, Tokens
from numbaformer.losses.base import check_paired
from numbaformer.models.base import (
    TRANSFORMER,
    Backbone,
    CausalLanguageModel,
    count_shifted,
    shift,
)
from numbaformer.models.sizes import check_new_model


class Seq2Seq(CausalLanguageModel):
    """Reads a source and writes a target, both in one vocabulary, unless the source is rows of floats."""

    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        check_new_model(config, config.encoder_layers + config.decoder_layers, seed)
        rng = np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.target_embedding = backbone.target_embedding(config, UNFILLED)
        if self.target_embedding:
            self.target_embedding.table = self.embedding.table
        self.source_embedding = backbone.source_embedding(config, rng)
        self.encoder = backbone.encoder(config, rng)
        self.decoder = backbone.decoder(config, rng, cross=True)

    def encode(self, source: Inputs) -> Tensor:
        """The memory: `[source tokens, width]`."""
        embedding: nn.Layer = self.source_embedding or self.embedding
        return self.encoder(embedding(source))

    def decode(self, target: Tokens, memory: Tensor) -> Tensor:
        """`[target tokens, width]`, from which `logits` predicts each next token."""
        return self.decoder((self.target_embedding or self.embedding)(target), memory)

    def __call__(self, source: Inputs, target: Tokens) -> Tensor:
        return self.logits(self.decode(target, self.encode(source)))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequences,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        source = run.inputs(inputs, "inputs")
        check_paired(inputs, targets)
        given, following = shift(run, targets, "targets")  # teacher forcing
        hidden = self.decode(given, self.encode(source))
        return self.cross_entropy(hidden, following, label_smoothing=label_smoothing, total=total)

    def count_targets(self, inputs: Sequences, targets: Sequences) -> int:
        return count_shifted(targets, "targets")
