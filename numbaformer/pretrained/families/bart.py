"""BART (Lewis and others, 2019): the 2017 encoder-decoder, with learned positions for each side."""

from dataclasses import replace
from functools import partial
from typing import Any

from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.module import UNFILLED, Module, Parameter, Source
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.core.tensor_files import Pending
from numbaformer.nn import Config
from numbaformer.pretrained.family import Family, Head, HubHead, Names

_BIAS = "final_logits_bias"  # which is stored as a matrix of one row


class Block(Module):
    def __init__(self, config: Config, rng: Generator, is_decoder: bool) -> None:
        width, heads, dropout = config.width, config.heads, config.dropout
        rates: dict[str, Any] = {"attention_dropout": config.attention_dropout, "dropout": dropout}
        self.attention = nn.MultiHeadAttention(width, heads, rng, causal=is_decoder, **rates)
        self.attention_norm = nn.LayerNorm(width)
        if is_decoder:
            self.cross_attention = nn.EncoderDecoderAttention(width, heads, rng, **rates)
            self.cross_norm = nn.LayerNorm(width)
        self.feed_forward = nn.MLP(
            width, config.ffn_width, rng, config.activation, True, dropout, config.activation_dropout
        )
        self.feed_forward_norm = nn.LayerNorm(width)

    def __call__(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        x = self.attention_norm(self.attention(x, residual=x))
        if memory is not None:
            x = self.cross_norm(self.cross_attention(x, memory, residual=x))
        return self.feed_forward_norm(self.feed_forward(x, residual=x))


class SecondReading(Module):
    """A classifier's decoder reads the text again, a place later, with the last token moved to the front."""

    is_inline = True

    def __init__(self, embedding: nn.TokenEmbedding, decoder: nn.Layer) -> None:
        self.target_embedding, self.decoder = embedding, decoder

    def __call__(self, tokens: Tokens, memory: Tensor) -> Tensor:
        embedding = self.target_embedding
        assert embedding.positions is not None
        assert embedding.norm is not None
        x = ops.embed(tokens, embedding.table, scale=embedding.scale)
        last = ops.pool(x, "last")
        x = ops.unfold(x - last, 3)[..., : x.width] + last  # since zeros stand before the first token
        x = embedding.norm(x + ops.embed_positions(x, embedding.positions))
        return self.decoder(ops.dropout(x, embedding.dropout), memory)


def block_names(stack: str) -> Names:
    layer = stack + ".layers.{}."
    block: Names = {
        "attention.query_key_value": tuple(f"{layer}self_attn.{part}_proj" for part in "qkv"),
        "attention.output": layer + "self_attn.out_proj",
        "attention_norm": layer + "self_attn_layer_norm",
        "cross_attention.query": layer + "encoder_attn.q_proj",
        "cross_attention.key_value": tuple(f"{layer}encoder_attn.{part}_proj" for part in "kv"),
        "cross_attention.output": layer + "encoder_attn.out_proj",
        "cross_norm": layer + "encoder_attn_layer_norm",
        "feed_forward.expand": layer + "fc1",
        "feed_forward.contract": layer + "fc2",
        "feed_forward_norm": layer + "final_layer_norm",
    }
    return {f"{stack}.blocks.{{}}.{ours}": theirs for ours, theirs in block.items()}


def _names(stack: str, embedding: str) -> Names:
    return {
        f"{embedding}.positions": f"{stack}.embed_positions.weight",
        f"{embedding}.norm": f"{stack}.layernorm_embedding",
        **block_names(stack),
    }


def _flattened(row: Source) -> NDArray[Any]:
    return row().reshape(-1)


class Bart(Family):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        return nn.TokenEmbedding(
            config.vocab_size,
            config.width,
            rng,
            scale=config.width**0.5 if config.scale_embeddings else 1.0,
            positions=Parameter.zeros(config.max_length, config.width),
            norm=nn.LayerNorm(config.width),
            dropout=config.dropout,
        )

    def target_embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding | None:
        return self.embedding(config, rng)

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        return nn.Sequential([Block(config, rng, False) for _ in range(config.encoder_layers)])

    def decoder(self, config: Config, rng: Generator, cross: bool) -> nn.Layer:
        return nn.Sequential([Block(config, rng, True) for _ in range(config.decoder_layers)])

    def second_reading(self, config: Config, embedding: Any, rng: Generator) -> nn.Layer:
        target_embedding = self.embedding(config, UNFILLED)
        target_embedding.table = embedding.table
        return SecondReading(target_embedding, self.decoder(config, rng, cross=True))

    def config_for(self, hub: HubHead) -> Config:
        config, settings = self.read_config(), self.settings
        if hub.key != "classify":
            return config
        settings.require("decoder_start_token_id", settings.get("eos_token_id", 2))
        rate = settings.get("classifier_dropout", 0.0)
        return replace(config, pooling="last", pooler="tanh", pooler_dropout=rate, classifier_dropout=rate)

    def read_config(self) -> Config:
        settings = self.settings
        heads, ffn_width = settings.get("encoder_attention_heads", 16), settings.get("encoder_ffn_dim", 4096)
        settings.require("decoder_attention_heads", heads)
        settings.require("decoder_ffn_dim", ffn_width)
        settings.require("is_encoder_decoder", True)
        settings.require("tie_word_embeddings", True)
        settings.require("is_decoder", False)
        settings.ignore("encoder_layerdrop", "decoder_layerdrop")  # they only skip layers in training
        return Config(
            vocab_size=settings.get("vocab_size", 50265),
            width=settings.get("d_model", 1024),
            heads=heads,
            ffn_width=ffn_width,
            encoder_layers=settings.get("encoder_layers", 12),
            decoder_layers=settings.get("decoder_layers", 12),
            activation=settings.activation("activation_function", "gelu"),
            max_length=settings.get("max_position_embeddings", 1024),
            positions="learned",
            scale_embeddings=settings.get("scale_embedding", False),
            embedding_norm=True,
            output_bias=True,
            dropout=settings.get("dropout", 0.1),
            attention_dropout=settings.get("attention_dropout", 0.0),
            activation_dropout=settings.get("activation_dropout", 0.0),
        )

    def adapt(self, tensors: dict[str, Source]) -> dict[str, Source]:
        if row := tensors.get(_BIAS):
            return tensors | {_BIAS: partial(_flattened, row)}
        return tensors

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        if bias := tensors.get(_BIAS):
            return tensors | {_BIAS: Pending((1, *bias.shape), lambda: bias.read()[None])}
        return tensors

    model_type, class_name, tokenizer_class, prefix = "bart", "Bart", "BartTokenizer", "model."
    first_position, optional = 2, (_BIAS,)
    names = {
        "embedding.table": "shared.weight",
        **_names("encoder", "embedding"),
        **_names("decoder", "target_embedding"),
    }
    aliases = {"shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")}
    heads = {
        "translate": Head("ForConditionalGeneration", {"output": "lm_head.weight", "output_bias": _BIAS}),
        "classify": Head(
            "ForSequenceClassification",
            {"pooler": "classification_head.dense", "head": "classification_head.out_proj"},
        ),
    }
