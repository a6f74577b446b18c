"""What the models share: each is a backbone and a head, with a loss for the trainer."""

from typing import Any

import numpy as np
from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.layout import Sequences, pack
from numbaformer.core.loss import Loss
from numbaformer.core.module import Module, Parameter
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError

IGNORE_INDEX = -1  # the target of a token that the loss leaves out


class Backbone:
    """Builds a model's parts. This one builds our own architectures, and a `Family` another."""

    def embedding(self, config: nn.Config, rng: Generator) -> nn.TokenEmbedding | nn.RowEmbedding:
        return nn.make_embedding(config, rng)

    def source_embedding(self, config: nn.Config, rng: Generator) -> nn.Layer | None:
        """For an encoder-decoder whose source is not tokens, such as a recording's spectrogram."""
        return None

    def target_embedding(self, config: nn.Config, rng: Generator) -> nn.TokenEmbedding | None:
        """A translator's second, if its target has positions of its own. The table of tokens is shared."""
        return None

    def encoder(self, config: nn.Config, rng: Generator) -> nn.Layer:
        return nn.make_stack(config, config.encoder_layers, rng)

    def decoder(self, config: nn.Config, rng: Generator, cross: bool) -> nn.Layer:
        return nn.make_stack(config, config.decoder_layers, rng, causal=True, cross=cross)

    def second_reading(self, config: nn.Config, embedding: Any, rng: Generator) -> nn.Layer | None:
        """For a classifier that reads its tokens again, beside their encoding, as BART's decoder does."""
        return None

    def sequence_head(self, config: nn.Config, rng: Generator) -> nn.Layer:
        """From the tokens' embeddings to the row that a sequence's last projection reads."""
        pooler = nn.Pooler(config, rng)
        transform = self.transform(config, rng) if config.head_transform else None
        return nn.Head(pooler, transform, config.classifier_dropout)

    def pooled_width(self, config: nn.Config) -> int:
        """Of that row."""
        return config.width

    def token_head(self, config: nn.Config, rng: Generator) -> nn.Layer:
        """The layers before the last projection, for a model with outputs for each token."""
        transform = self.transform(config, rng) if config.head_transform else None
        return nn.Head(None, transform, config.tagger_dropout)

    def transform(self, config: nn.Config, rng: Generator) -> nn.Layer:
        """The same for a masked language model."""
        linear = nn.Linear(config.width, config.width, rng)
        return nn.Transform(linear, config.activation, nn.LayerNorm(config.width, config.norm_eps))


TRANSFORMER = Backbone()


class Model(Module):
    """A module that a `Trainer` can train."""

    config: nn.Config

    def loss(
        self,
        run: Run,
        inputs: Sequences,
        targets: Any,
        label_smoothing: float = 0.0,
        total: int | None = None,
    ) -> Loss:
        """The batch's summed loss over `total`, which by default is its own count of targets."""
        raise InputError(f"a {type(self).__name__} has no loss of its own: give the Trainer one, as loss=")

    def count_targets(self, inputs: Sequences, targets: Any) -> int:
        """How many predictions the loss of this batch sums over. By default, one a sequence."""
        return len(inputs)


class Predictor(Model):
    """A model whose head ends in a projection to logits."""

    pre_head: nn.Layer | None = None  # the layers before that projection
    head: nn.Layer

    def logits(self, hidden: Tensor) -> Tensor:
        return self._last_layer()(self.features(hidden))

    def cross_entropy(self, hidden: Tensor, targets: Tokens, **options: Any) -> Loss:
        """A plain last layer is fused with the loss, so that all the logits never exist at once."""
        last, candidates = self._last_layer(), hidden.run.candidates
        if type(last) is not nn.Linear or type(self).logits is not Predictor.logits:
            return ops.cross_entropy(self.logits(hidden), None, None, targets, **options)
        features = self.features(hidden)
        if candidates is None or last.bias is not None:
            return ops.cross_entropy(features, last.weight, last.bias, targets, **options)
        return ops.sampled_cross_entropy(features, last.weight, targets, candidates, **options)

    def features(self, hidden: Tensor) -> Tensor:
        """What the last layer reads."""
        return hidden if self.pre_head is None else self.pre_head(hidden)

    def _last_layer(self) -> nn.Layer:
        return self.head


class CausalLanguageModel(Predictor):
    """A model that predicts the next token."""

    output_bias: Parameter | None = None

    def __init__(self, config: nn.Config, rng: Generator, backbone: Backbone) -> None:
        self.config = config
        self.embedding = with_vocabulary(backbone.embedding(config, rng))
        self.output = output_projection(config, self.embedding, rng)
        if config.output_bias:
            self.output_bias = Parameter(np.zeros(config.vocab_size), trainable=False)

    def _last_layer(self) -> nn.Layer:
        return nn.Linear.of(self.output, self.output_bias)


def with_vocabulary(embedding: nn.TokenEmbedding | nn.RowEmbedding) -> nn.TokenEmbedding:
    if isinstance(embedding, nn.RowEmbedding):
        raise InputError("a model that predicts tokens must read them too, so it takes no input_width")
    return embedding


def output_projection(config: nn.Config, embedding: nn.TokenEmbedding, rng: Generator) -> Parameter:
    is_tied = config.tie_embeddings
    weight = embedding.table if is_tied else nn.Linear(config.width, config.vocab_size, rng).weight
    weight.is_matrix = weight.is_table = True
    return weight


def shift(run: Run, sequences: Sequences, name: str) -> tuple[Tokens, Tokens]:
    """Every token but each sequence's last, and the token that follows each of those."""
    ids, lengths = pack(sequences, name)
    is_last = np.zeros(len(ids), bool)
    is_last[np.cumsum(lengths)[lengths > 0] - 1] = True
    rows = np.flatnonzero(~is_last)
    given = run.packed_tokens(ids[rows], np.maximum(lengths - 1, 0))
    return given, Tokens(run, given.layout, ids[rows + 1])


def count_shifted(sequences: Sequences, name: str) -> int:
    return int(np.maximum(pack(sequences, name)[1] - 1, 0).sum())
