"""Whisper (Radford and others, 2022): an encoder-decoder that reads a log-mel spectrogram and writes text."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.module import Module, Parameter, Source
from numbaformer.core.tensor import Inputs, Tensor
from numbaformer.core.tensor_files import Pending
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.families import bart
from numbaformer.pretrained.family import Family, Head, Names

_KERNEL_SIZE = 3
_CONVOLUTION = re.compile(r"source_embedding\.(first|second)\.weight")
_SOURCE_POSITIONS = "source_embedding.positions"


class FrameEmbedding(Module):
    """Two convolutions along time, of which the second halves the length, and then the positions."""

    def __init__(self, config: Config, positions: int, rng: Generator) -> None:
        self.bands, self.dropout = config.input_width or 0, config.dropout
        self.first = nn.Linear(_KERNEL_SIZE * self.bands, config.width, rng)
        self.second = nn.Linear(_KERNEL_SIZE * config.width, config.width, rng)
        self.positions = Parameter(np.zeros((positions, config.width), np.float32), trainable=False)

    def __call__(self, frames: Inputs) -> Tensor:
        if not isinstance(frames, Tensor) or frames.width != self.bands:
            raise InputError(f"this model reads a spectrogram, as rows of {self.bands} floats")
        x = ops.activate(self.first(ops.unfold(frames, _KERNEL_SIZE)), "gelu")
        x = ops.activate(self.second(ops.unfold(x, _KERNEL_SIZE, stride=2)), "gelu")
        return ops.dropout(x + ops.embed_positions(x, self.positions), self.dropout)


class Block(bart.Block):
    """BART's layers, with each norm before its sub-layer."""

    def __call__(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        x = self.attention(self.attention_norm(x), residual=x)
        if memory is not None:
            x = self.cross_attention(self.cross_norm(x), memory, residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


def _names(stack: str) -> Names:
    return {**bart.block_names(stack), f"{stack}.norm": f"{stack}.layer_norm"}


class Whisper(Family):
    def source_embedding(self, config: Config, rng: Generator) -> nn.Layer:
        return FrameEmbedding(config, self._source_positions(), rng)

    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        positions = Parameter.zeros(config.max_length, config.width)
        return nn.TokenEmbedding(
            config.vocab_size, config.width, rng, positions=positions, dropout=config.dropout
        )

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        blocks = [Block(config, rng, False) for _ in range(config.encoder_layers)]
        return nn.Sequential(blocks, nn.LayerNorm(config.width))

    def decoder(self, config: Config, rng: Generator, cross: bool) -> nn.Layer:
        blocks = [Block(config, rng, True) for _ in range(config.decoder_layers)]
        return nn.Sequential(blocks, nn.LayerNorm(config.width))

    def _source_positions(self) -> int:
        return self.settings.whole("max_source_positions", 1500, 1, 1 << 15)

    def read_config(self) -> Config:
        settings = self.settings
        heads, ffn_width = settings.get("encoder_attention_heads", 6), settings.get("encoder_ffn_dim", 1536)
        settings.require("decoder_attention_heads", heads)
        settings.require("decoder_ffn_dim", ffn_width)
        settings.require("is_encoder_decoder", True)
        settings.require("scale_embedding", False)
        # These are for training, for another head, and for the times of single words.
        settings.ignore("encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment")
        settings.ignore(*(name for name in settings.values if name.startswith("mask_")))
        settings.ignore("classifier_proj_size", "use_weighted_layer_sum", "median_filter_width")
        self._source_positions()  # which refuses a bad setting now, and not when the layers are built
        return Config(
            vocab_size=settings.get("vocab_size", 51865),
            input_width=settings.whole("num_mel_bins", 80, 8, 256),
            width=settings.get("d_model", 384),
            heads=heads,
            ffn_width=ffn_width,
            encoder_layers=settings.get("encoder_layers", 4),
            decoder_layers=settings.get("decoder_layers", 4),
            activation=settings.activation("activation_function", "gelu"),
            norm="pre",
            max_length=settings.get("max_target_positions", 448),
            positions="learned",
            scale_embeddings=False,
            tie_embeddings=settings.get("tie_word_embeddings", True),
            dropout=settings.get("dropout", 0.0),
            attention_dropout=settings.get("attention_dropout", 0.0),
            activation_dropout=settings.get("activation_dropout", 0.0),
        )

    def adapt(self, tensors: dict[str, Source]) -> dict[str, Source]:
        """The keys have no bias. One would add the same to all of a query's scores, and so change nothing."""
        zeros = partial(np.zeros, self.settings.get("d_model", 384), np.float32)
        keys = [name.removesuffix("weight") for name in tensors if name.endswith("k_proj.weight")]
        return tensors | {f"{name}bias": zeros for name in keys}

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("k_proj.bias")}

    def our_layout(self, ours: str, values: NDArray[Any]) -> NDArray[Any]:
        """A convolution's `[out, in, taps]` is the matrix `[out, taps · in]`."""
        if _CONVOLUTION.fullmatch(ours) and values.ndim == 3:
            return values.transpose(0, 2, 1).reshape(len(values), -1)
        return values

    def their_layout(self, ours: str, tensor: Pending) -> Pending:
        if _CONVOLUTION.fullmatch(ours):
            outputs, inputs = tensor.shape[0], tensor.shape[1] // _KERNEL_SIZE
            return Pending(
                (outputs, inputs, _KERNEL_SIZE),
                lambda: tensor.read().reshape(outputs, _KERNEL_SIZE, inputs).transpose(0, 2, 1),
            )
        if ours == _SOURCE_POSITIONS:  # a model that was tuned on short clips uses only the first
            rows = self._source_positions()
            return Pending((rows, tensor.shape[1]), lambda: tensor.read()[:rows])
        return tensor

    model_type, class_name, tokenizer_class, prefix = "whisper", "Whisper", "WhisperTokenizer", "model."
    names = {
        "source_embedding.first": "encoder.conv1",
        "source_embedding.second": "encoder.conv2",
        _SOURCE_POSITIONS: "encoder.embed_positions.weight",
        "embedding.table": "decoder.embed_tokens.weight",
        "embedding.positions": "decoder.embed_positions.weight",
        **_names("encoder"),
        **_names("decoder"),
    }
    heads = {"transcribe": Head("ForConditionalGeneration", {"output": "proj_out.weight"})}
