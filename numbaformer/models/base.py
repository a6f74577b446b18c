"""What the models share: a configuration, a loss for the trainer, and the way to logits."""

from collections.abc import Sized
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
        raise InputError(f"a {type(self).__name__} has no loss, so a Trainer cannot train it")

    def count_targets(self, inputs: Sequences, targets: Any) -> int:
        """How many predictions the loss of this batch sums over."""
        raise NotImplementedError


class CausalLanguageModel(Model):
    """A model that predicts the next token."""

    def __init__(self, config: nn.Config, rng: Generator) -> None:
        self.config = config
        self.embedding = nn.Embedding(config, rng)
        self.output = output_projection(config, self.embedding, rng)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[tokens, vocab_size]`."""
        return ops.linear(hidden, self.output)


def output_projection(config: nn.Config, embedding: nn.Embedding, rng: Generator) -> Parameter:
    return (
        embedding.table if config.tie_embeddings else nn.Linear(config.width, config.vocab_size, rng).weight
    )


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


def check_paired(inputs: Sized, targets: Any) -> None:
    if not hasattr(targets, "__len__") or len(targets) != len(inputs):
        found = len(targets) if hasattr(targets, "__len__") else repr(targets)
        raise InputError(f"{len(inputs)} inputs need as many targets, not {found}")
