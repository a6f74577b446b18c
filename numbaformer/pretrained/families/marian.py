"""Marian (Junczys-Dowmunt and others, 2018), which OPUS-MT's translators are: the 2017 Transformer itself."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.module import Constant
from numbaformer.nn import Config
from numbaformer.nn.embedding import sinusoids
from numbaformer.pretrained.families.bart import Bart
from numbaformer.pretrained.family import Head


class Marian(Bart):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        waves = sinusoids(config.max_length, config.width)
        return nn.TokenEmbedding(
            config.vocab_size,
            config.width,
            rng,
            scale=config.width**0.5 if config.scale_embeddings else 1.0,
            positions=Constant(np.hstack([waves[:, ::2], waves[:, 1::2]])),  # all the sines come first
            dropout=config.dropout,
        )

    def target_embedding(self, config: Config, rng: Generator) -> None:
        return None

    def read_config(self) -> Config:
        settings = self.settings
        settings.require("share_encoder_decoder_embeddings", True)
        settings.require("decoder_vocab_size", vocab_size := settings.get("vocab_size", 58101))
        return replace(
            super().read_config(), vocab_size=vocab_size, positions="sinusoidal", embedding_norm=False
        )

    model_type, class_name, tokenizer_class = "marian", "Marian", "MarianTokenizer"
    heads = {"translate": Head("MTModel", Bart.heads["translate"].names)}
