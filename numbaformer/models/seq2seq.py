"""The encoder-decoder Transformer."""

import numpy as np

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.models.base import CausalLanguageModel, check_paired, count_shifted, shift
from numbaformer.models.sizes import check_weights


class Seq2Seq(CausalLanguageModel):
    """Reads a source and writes a target, both in one vocabulary."""

    def __init__(self, config: nn.Config, seed: int = 0) -> None:
        check_weights(config, config.encoder_layers + config.decoder_layers)
        rng = np.random.default_rng(seed)
        super().__init__(config, rng)
        self.encoder = nn.make_stack(config, config.encoder_layers, rng)
        self.decoder = nn.make_stack(config, config.decoder_layers, rng, causal=True, cross=True)

    def encode(self, source: Tokens) -> Tensor:
        """The memory: `[source tokens, width]`."""
        return self.encoder(self.embedding(source))

    def decode(self, target: Tokens, memory: Tensor) -> Tensor:
        """`[target tokens, width]`, from which `logits` predicts each next token."""
        return self.decoder(self.embedding(target), memory)

    def __call__(self, source: Tokens, target: Tokens) -> Tensor:
        return self.logits(self.decode(target, self.encode(source)))

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequences,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        source = run.tokens(inputs, "inputs")
        check_paired(inputs, targets)
        given, following = shift(run, targets, "targets")
        hidden = self.decode(given, self.encode(source))
        return ops.cross_entropy(
            hidden, self.output, None, following, label_smoothing=label_smoothing, total=total
        )

    def count_targets(self, inputs: Sequences, targets: Sequences) -> int:
        return count_shifted(targets, "targets")
