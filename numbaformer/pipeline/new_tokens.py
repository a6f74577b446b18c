"""Rows in a translator's tables for the tokens that its vocabulary has gained."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.models import Model, Seq2Seq
from numbaformer.tasks.base import LoadedModel
from numbaformer.text.tokenizer import Tokenizer


def add_rows(base: LoadedModel, tokenizer: Tokenizer, seed: int) -> None:
    """Change the base model, whose weights a run is about to take. Its spare rows are used first."""
    model, known = base.model, base.task.tokenizer.vocab_size
    if not isinstance(model, Seq2Seq) or tokenizer.vocab_size == known:
        return
    new, rng = range(known, tokenizer.vocab_size), np.random.default_rng([seed, 5])
    size = max(model.config.vocab_size, tokenizer.vocab_size)

    def extended(parameter: Parameter) -> Parameter:
        values = np.resize(parameter.numpy(), (size, *parameter.shape[1:]))
        values[new] = _drawn(values[:known], len(new), rng)
        result = Parameter(values, parameter.trainable)
        result.is_matrix, result.is_table = parameter.is_matrix, parameter.is_table
        return result

    is_tied = model.output is model.embedding.table
    model.embedding.table = extended(model.embedding.table)
    model.output = model.embedding.table if is_tied else extended(model.output)
    if model.target_embedding:
        model.target_embedding.table = model.embedding.table
    if model.output_bias is not None:
        bias = np.pad(model.output_bias.numpy(), (0, size - model.config.vocab_size))
        model.output_bias = Parameter(bias, trainable=False)
    model.config = replace(model.config, vocab_size=size)
    settings = base.origin["config.json"] if base.origin else {}
    settings.update({name: size for name in ("vocab_size", "decoder_vocab_size") if name in settings})


def train_grown_tables(model: Model, base: LoadedModel, tokenizer: Tokenizer) -> None:
    """For a run with LoRA, whose adapter stores only what it trains. The base model lacks the new rows."""
    if isinstance(model, Seq2Seq) and tokenizer.vocab_size > base.task.tokenizer.vocab_size:
        model.embedding.table.trainable = model.output.trainable = True


def _drawn(known: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[Any]:
    """Rows like the known ones. Tuning hardly moves T5's large rows, so they must start distinct."""
    noise = rng.standard_normal((count, *known.shape[1:]))
    return np.asarray(known.mean(0) + known.std(0) * noise)
