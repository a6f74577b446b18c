"""The encoder-only Transformer, on which the classifier, the tagger and BERT's pre-training stand."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.module import Constant
from numbaformer.core.run import Run
from numbaformer.core.tensor import Inputs, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.losses.base import check_paired
from numbaformer.losses.matching import matching_loss
from numbaformer.models.base import IGNORE_INDEX, TRANSFORMER, Backbone, Model, Predictor
from numbaformer.models.sizes import check_new_model
from numbaformer.nn.config import GATED
from numbaformer.ops.pool import Pooling


class Encoder(Model):
    """`encoder_layers` blocks, which give an embedding to each token, or to each row of floats."""

    output_name = "last_hidden_state"  # in an ONNX graph
    sentence_pooling: Pooling | None = None  # setting it makes `losses.contrastive` the model's own loss
    transform: nn.Layer
    transform_norm: nn.Layer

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

    def _transformed(self, x: Tensor) -> Tensor:
        """For a head that has a `transform`."""
        activation = "gelu" if self.config.activation in GATED else self.config.activation
        return self.transform_norm(ops.activate(self.transform(x), activation))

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


class SequencePredictor(Encoder, Predictor):
    """Pools the tokens' embeddings to one a sequence, and projects that to its `outputs`."""

    output_name = "logits"

    def __init__(self, config: nn.Config, outputs: int, seed: int | Generator, backbone: Backbone) -> None:
        rng = np.random.default_rng(seed)
        super().__init__(config, rng, backbone)
        self.unit_gain = Constant(np.ones(config.width)) if config.pooled_norm else None
        self.pooler = nn.Linear(config.width, config.width, rng) if config.pooler else None
        if config.head_transform:
            self.transform, self.transform_norm = backbone.transform(config, rng)
        self.head = nn.Linear(config.width, outputs, rng)

    def features(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[sequences, width]`."""
        config = self.config
        x = ops.pool(hidden, config.pooling)
        if self.unit_gain is not None:
            x = ops.layer_norm(x, self.unit_gain, eps=1e-12)
        if self.pooler and config.pooler:
            x = ops.activate(self.pooler(ops.dropout(x, config.pooler_dropout)), config.pooler)
        return ops.dropout(self._transformed(x) if config.head_transform else x, config.classifier_dropout)

    def _last_layer(self) -> nn.Layer:
        return self.head

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.logits(self.encode(inputs))


class TokenPredictor(Encoder, Predictor):
    """An encoder with a target for each token, or `IGNORE_INDEX`."""

    output_name = "logits"

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.logits(self.encode(inputs))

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
