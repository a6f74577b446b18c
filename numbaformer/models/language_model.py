"""The decoder-only Transformer."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.shared_prefix import SharedPrefix, count_shared
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.losses.base import check_paired
from numbaformer.models.base import (
    IGNORE_INDEX,
    TRANSFORMER,
    Backbone,
    CausalLanguageModel,
    count_shifted,
    shift,
)
from numbaformer.models.sizes import check_new_model


class LanguageModel(CausalLanguageModel):
    """Predicts each token from those before it, with `decoder_layers` blocks."""

    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        check_new_model(config, config.decoder_layers, seed)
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
        targets: Sequences | None = None,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        """Any `targets` are the inputs again, with `IGNORE_INDEX` for each token that is not learned."""
        given, following = shift(run, inputs, "inputs")
        if targets is None:
            hidden = self.decode(given)
        else:
            check_paired(inputs, targets)
            wanted = shift(run, targets, "targets")[1]
            is_learned = wanted.ids != IGNORE_INDEX
            if not wanted.layout.matches(given.layout) or (wanted.ids != following.ids)[is_learned].any():
                raise InputError(
                    "a LanguageModel predicts its own inputs: targets must be None, or them with -1s"
                )
            hidden = self._decode_chosen(given, is_learned)
            following = Tokens(run, hidden.layout, wanted.ids[is_learned])
        return self.cross_entropy(hidden, following, label_smoothing=label_smoothing, total=total)

    def count_targets(self, inputs: Sequences, targets: Sequences | None = None) -> int:
        if targets is None:
            return count_shifted(inputs, "inputs")
        return sum(int(np.count_nonzero(np.asarray(each[1:]) != IGNORE_INDEX)) for each in targets)

    def _decode_chosen(self, tokens: Tokens, chosen: NDArray[np.bool_]) -> Tensor:
        """If the run allows, what all the sequences begin with is read once, up to the first chosen token."""
        run, whole = tokens.run, tokens.layout
        if run.shares_prefix and len(whole) > 1:
            common = count_shared(np.split(tokens.ids, whole.starts[1:]))
            if count := int(whole.host_positions[chosen].min(initial=common)):
                layout = SharedPrefix(run.backend, whole, count)
                tokens = Tokens(run, layout, tokens.ids[layout.has_row], run.training)
                chosen = chosen[layout.has_row]
        return ops.select(self.decode(tokens), chosen)
