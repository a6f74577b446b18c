"""The encoder-only Transformer, on which the classifier, the tagger and BERT's pre-training stand."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.run import Run
from numbaformer.core.tensor import Inputs, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.losses.base import check_paired
from numbaformer.losses.matching import matching_loss
from numbaformer.models.base import IGNORE_INDEX, TRANSFORMER, Backbone, Model, Predictor
from numbaformer.models.sizes import check_new_model
from numbaformer.ops.pool import Pooling


class Encoder(Model):
    """`encoder_layers` blocks, which give an embedding to each token, or to each row of floats."""

    output_name = "last_hidden_state"  # in an ONNX graph
    sentence_pooling: Pooling | None = None  # setting it makes `losses.contrastive` the model's own loss

    def __init__(
        self, config: nn.Config, seed: int | Generator = 0, backbone: Backbone = TRANSFORMER
    ) -> None:
        check_new_model(config, config.encoder_layers, seed)
        rng = np.random.default_rng(seed)
        self.config = config
        self.embedding: Any = backbone.embedding(config, rng)
        self.encoder = backbone.encoder(config, rng)

    def encode(self, inputs: Inputs) -> Tensor:
        """`[tokens, width]`."""
        return self.encoder(self.embedding(inputs))

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.encode(inputs)

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Any,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        if self.sentence_pooling is None:
            return super().loss(run, inputs, targets)
        return matching_loss(self, run, inputs, targets, label_smoothing, total, self.sentence_pooling)


class EncoderWithHead(Encoder, Predictor):
    output_name = "logits"

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.logits(self.encode(inputs))


class SequencePredictor(EncoderWithHead):
    """Pools the tokens' embeddings to one a sequence, and projects that to its `outputs`."""

    head: nn.Linear
    second_reading: nn.Layer | None = None

    def __init__(self, config: nn.Config, outputs: int, seed: int | Generator, backbone: Backbone) -> None:
        rng = np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.second_reading = backbone.second_reading(config, self.embedding, rng)
        self.pre_head = backbone.sequence_head(config, rng)
        self.head = nn.Linear(backbone.pooled_width(config), outputs, rng)

    def encode(self, inputs: Inputs) -> Tensor:
        hidden = super().encode(inputs)
        return hidden if self.second_reading is None else self.second_reading(inputs, hidden)


class TokenPredictor(EncoderWithHead):
    """An encoder with a target for each token, or `IGNORE_INDEX`."""

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Sequences,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        batch = run.inputs(inputs, "inputs")
        check_paired(inputs, targets)
        ids, counts = pack(targets, "targets")
        lengths = batch.layout.lengths
        if (counts != lengths).any():
            row = (counts != lengths).argmax()
            raise InputError(f"sequence {row} has {lengths[row]} tokens but {counts[row]} targets")
        hidden = ops.select(self.encode(batch), ids != IGNORE_INDEX)
        answers = Tokens(run, hidden.layout, ids[ids != IGNORE_INDEX])
        return self.cross_entropy(hidden, answers, label_smoothing=label_smoothing, total=total)

    def count_targets(self, inputs: Sequences, targets: Sequences) -> int:
        return int((pack(targets, "targets")[0] != IGNORE_INDEX).sum())


def check_labels(labels: Sequence[str]) -> list[str]:
    listed = isinstance(labels, Sized) and not isinstance(labels, str)
    if not listed or len(labels) < 2 or len(set(labels)) < len(labels):
        raise InputError(f"labels must be two or more different names, not {labels!r}")
    return list(labels)
