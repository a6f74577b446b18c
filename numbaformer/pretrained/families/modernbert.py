"""ModernBERT (Warner and others, 2024): a pre-norm encoder with RoPE, GeGLU and mostly local attention."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.module import UNFILLED, Module
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pretrained.family import Family, Head

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_TRANSFORM = {"transform": "head.dense", "transform_norm": "head.norm"}


class Block(Module):
    def __init__(
        self, config: Config, rng: Generator, rope: nn.RoPE, window: int | None, is_first: bool
    ) -> None:
        width, dropout = config.width, config.attention_dropout
        self.attention = nn.MultiHeadAttention(
            width,
            config.heads,
            rng,
            bias=False,
            window=window,
            rotations=rope,
            attention_dropout=dropout,
            dropout=dropout,
        )
        self.attention_norm = None if is_first else _norm(config)  # the embeddings have just had one
        self.feed_forward = nn.MLP(
            width, config.ffn_width, rng, config.activation, False, config.dropout, config.activation_dropout
        )
        self.feed_forward_norm = _norm(config)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention(self.attention_norm(x) if self.attention_norm else x, residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, config.norm_eps, bias=False)


class ModernBert(Family):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        dropout = config.embedding_dropout or 0.0
        return nn.TokenEmbedding(config.vocab_size, config.width, rng, norm=_norm(config), dropout=dropout)

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        ropes = {
            kind: nn.RoPE(nn.rotations(config.max_length, config.head_size, base))
            for kind, base in self._rotary_bases().items()
        }
        blocks = []
        for number, kind in enumerate(self._layer_types(config.encoder_layers)):
            window = config.window if kind == _LOCAL else None
            blocks.append(Block(config, rng, ropes[kind], window, is_first=number == 0))
        return nn.Sequential(blocks, _norm(config))

    def transform(self, config: Config, rng: Generator) -> nn.Layer:
        linear = nn.Linear(config.width, config.width, rng, self.settings.get("classifier_bias", False))
        return nn.Transform(linear, "gelu", _norm(config))

    def _layer_types(self, layers: int) -> list[str]:
        every = self.settings.whole("global_attn_every_n_layers", 3, 1, 1000)
        kinds: list[str] = self.settings.get(
            "layer_types", [_LOCAL if i % every else _GLOBAL for i in range(layers)]
        )
        if len(kinds) != layers or not set(kinds) <= {_GLOBAL, _LOCAL}:
            raise InputError(f"layer_types must say {_GLOBAL} or {_LOCAL} for each layer, not {kinds!r:.80}")
        return kinds

    def _rotary_bases(self) -> dict[str, float]:
        settings, bases = self.settings, {}
        for kind, name, usual in ((_GLOBAL, "global", 160_000.0), (_LOCAL, "local", 10_000.0)):
            rope = settings.within("rope_parameters").within(kind)
            rope.require("rope_type", "default")
            bases[kind] = rope.positive("rope_theta", settings.get(f"{name}_rope_theta", usual))
        return bases

    def read_config(self) -> Config:
        settings = self.settings
        for name in ("attention_bias", "mlp_bias", "norm_bias", "rope_scaling"):
            settings.require(name, False)
        settings.require("decoder_bias", True)
        settings.require("classifier_bias", False, True)
        settings.require("classifier_activation", settings.require("hidden_activation", "gelu"))
        settings.ignore("layer_norm_eps", "deterministic_flash_attn", "reference_compile")
        settings.ignore("sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad")
        config = Config(
            vocab_size=settings.get("vocab_size", 50368),
            width=settings.get("hidden_size", 768),
            heads=settings.get("num_attention_heads", 12),
            ffn_width=settings.get("intermediate_size", 1152),
            encoder_layers=settings.get("num_hidden_layers", 22),
            decoder_layers=0,
            activation="geglu",
            norm="pre",
            norm_eps=settings.get("norm_eps", 1e-5),
            bias=False,
            max_length=settings.get("max_position_embeddings", 8192),
            positions="rotary",
            rotary_base=self._rotary_bases()[_GLOBAL],
            window=settings.get("local_attention", 128) // 2 + 1,
            scale_embeddings=False,
            embedding_norm=True,
            tie_embeddings=settings.get("tie_word_embeddings", True),
            pooling="first" if settings.require("classifier_pooling", "cls", "mean") == "cls" else "mean",
            head_transform=True,
            dropout=0.0,
            embedding_dropout=settings.get("embedding_dropout", 0.0),
            attention_dropout=settings.get("attention_dropout", 0.0),
            activation_dropout=settings.get("mlp_dropout", 0.0),
            classifier_dropout=settings.get("classifier_dropout", 0.0),
            tagger_dropout=settings.get("classifier_dropout", 0.0),
        )
        self._layer_types(config.encoder_layers)
        return config

    def averaging(self, model: SequencePredictor) -> tuple[SequencePredictor, dict[str, Any]]:
        """Its head's norm is ours, and GELU is the identity far above 0."""
        changes = {"classifier_pooling": "mean", "classifier_bias": True}
        family = type(self)(self.settings.updated(changes))
        config = replace(model.config, pooled_norm=False, head_transform=True)
        twin = SequencePredictor(config, model.head.weight.shape[0], UNFILLED, family)
        weights = twin.weights() | model.weights()
        weights["transform.weight"][:] = np.eye(config.width)
        weights["transform.bias"][:] = 6 + abs(weights["encoder.norm.weight"]).max() * np.sqrt(config.width)
        twin.load_weights(weights)
        return twin, changes

    model_type, class_name, prefix = "modernbert", "ModernBert", "model."
    tokenizer_class, can_average = "PreTrainedTokenizerFast", True
    names = {
        "embedding.table": "embeddings.tok_embeddings.weight",
        "embedding.norm": "embeddings.norm",
        "encoder.blocks.{}.attention_norm": "layers.{}.attn_norm",
        "encoder.blocks.{}.attention.query_key_value": "layers.{}.attn.Wqkv",
        "encoder.blocks.{}.attention.output": "layers.{}.attn.Wo",
        "encoder.blocks.{}.feed_forward_norm": "layers.{}.mlp_norm",
        "encoder.blocks.{}.feed_forward.expand": "layers.{}.mlp.Wi",
        "encoder.blocks.{}.feed_forward.contract": "layers.{}.mlp.Wo",
        "encoder.norm": "final_norm",
    }
    heads = {
        "embed": Head("Model", {}),
        "mlm": Head("ForMaskedLM", {**_TRANSFORM, "output": "decoder.weight", "output_bias": "decoder.bias"}),
        "classify": Head("ForSequenceClassification", {**_TRANSFORM, "head": "classifier"}),
        "tag": Head("ForTokenClassification", {**_TRANSFORM, "head": "classifier"}),
        "answer": Head("ForQuestionAnswering", {**_TRANSFORM, "head": "classifier"}),
    }
