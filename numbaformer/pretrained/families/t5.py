"""T5 and Flan-T5 (Raffel and others, 2020): an encoder-decoder whose attention is biased by distance."""

from typing import Any

from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.nn import Config
from numbaformer.pretrained.family import Family, Head, Names

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gated-gelu": "geglu_tanh", "gated-silu": "swiglu"}


class Block(Module):
    def __init__(self, config: Config, rng: Generator, bias: ops.PositionBias, is_decoder: bool) -> None:
        width, heads, dropout = config.width, config.heads, config.dropout
        # The scores are not divided by sqrt(head_size): the first weights were drawn smaller instead.
        options: dict[str, Any] = {"head_size": config.head_size, "bias": False, "scale": 1.0}
        options |= {"attention_dropout": config.attention_dropout, "dropout": dropout}
        self.attention = nn.MultiHeadAttention(
            width, heads, rng, causal=is_decoder, position_bias=bias, **options
        )
        self.attention_norm = nn.RMSNorm(width, config.norm_eps)
        if is_decoder:
            self.cross_attention = nn.EncoderDecoderAttention(width, heads, rng, **options)
            self.cross_norm = nn.RMSNorm(width, config.norm_eps)
        self.feed_forward = nn.MLP(
            width, config.ffn_width, rng, config.activation, False, dropout, config.activation_dropout
        )
        self.feed_forward_norm = nn.RMSNorm(width, config.norm_eps)

    def __call__(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        x = self.attention(self.attention_norm(x), residual=x)
        if memory is not None:
            x = self.cross_attention(self.cross_norm(x), memory, residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


class Stack(nn.Sequential):
    def __init__(self, blocks: list[Block], config: Config, scale: float) -> None:
        super().__init__(blocks, nn.RMSNorm(config.width, config.norm_eps))
        self.dropout, self.scale = config.dropout, scale

    def __call__(self, x: Tensor, *memory: Tensor) -> Tensor:
        x = ops.dropout(super().__call__(x, *memory), self.dropout)
        return x if self.scale == 1 else x * self.scale


class T5(Family):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        return nn.TokenEmbedding(config.vocab_size, config.width, rng, dropout=config.dropout)

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        bias = self._position_bias(config, both_ways=True)
        return Stack([Block(config, rng, bias, False) for _ in range(config.encoder_layers)], config, 1.0)

    def decoder(self, config: Config, rng: Generator, cross: bool) -> nn.Layer:
        bias, scale = self._position_bias(config, both_ways=False), config.width**-0.5
        blocks = [Block(config, rng, bias, True) for _ in range(config.decoder_layers)]
        return Stack(blocks, config, scale if self._scales_outputs() else 1.0)

    def _position_bias(self, config: Config, both_ways: bool) -> ops.PositionBias:
        """All of a stack's blocks share one."""
        count, reach = self._buckets()
        return ops.PositionBias(
            Parameter.zeros(count, config.heads), nn.distance_buckets(count, reach, both_ways)
        )

    def _buckets(self) -> tuple[int, int]:
        count = self.settings.whole("relative_attention_num_buckets", 32, 4, 1024)
        return count, self.settings.whole("relative_attention_max_distance", 128, count // 2 + 1, 1 << 16)

    def _scales_outputs(self) -> bool:
        is_tied = self.settings.get("tie_word_embeddings", True)
        return bool(self.settings.get("scale_decoder_outputs", is_tied))

    def untied(self) -> dict[str, Any]:
        return {**super().untied(), "scale_decoder_outputs": self._scales_outputs()}

    def read_config(self) -> Config:
        settings = self.settings
        settings.require("is_encoder_decoder", True)
        settings.require("is_decoder", False)
        kind = settings.require("feed_forward_proj", *_ACTIVATIONS)
        dropout = settings.get("dropout_rate", 0.1)
        settings.require("is_gated_act", kind.startswith("gated"))
        settings.require("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
        self._buckets()  # these two refuse bad settings now, and not when the layers are built
        self._scales_outputs()
        return Config(
            vocab_size=settings.get("vocab_size", 32128),
            width=settings.get("d_model", 512),
            heads=settings.get("num_heads", 8),
            head_width=settings.get("d_kv", 64),
            ffn_width=settings.get("d_ff", 2048),
            encoder_layers=settings.get("num_layers", 6),
            decoder_layers=settings.get("num_decoder_layers", settings.get("num_layers", 6)),
            activation=_ACTIVATIONS[kind],
            norm="pre",
            rms_norm=True,
            norm_eps=settings.get("layer_norm_epsilon", 1e-6),
            bias=False,
            max_length=settings.get("n_positions", 512),
            positions="relative",
            scale_embeddings=False,
            dropout=dropout,
            attention_dropout=dropout,
            activation_dropout=dropout,
        )

    model_type, class_name, tokenizer_class, prefix = "t5", "T5", "T5Tokenizer", ""
    lr_factor = 5.0  # its weights are large, so an update of the usual size hardly moves them
    heads = {"translate": Head("ForConditionalGeneration", {"output": "lm_head.weight"})}
    aliases = {"shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")}

    @property
    def names(self) -> Names:  # type: ignore[override]
        expand = ("wi_0", "wi_1") if "gated" in self.settings.get("feed_forward_proj", "") else ("wi",)
        names: dict[str, Any] = {"embedding.table": "shared.weight"}
        for stack, last in (("encoder", 1), ("decoder", 2)):
            own, cross, mlp = (f"{stack}.block.{{}}.layer.{number}." for number in (0, 1, last))
            block = {
                "attention_norm": own + "layer_norm",
                "attention.query_key_value": tuple(f"{own}SelfAttention.{part}" for part in "qkv"),
                "attention.output": own + "SelfAttention.o",
                "attention.position_bias.table": own + "SelfAttention.relative_attention_bias.weight",
                "cross_norm": cross + "layer_norm",
                "cross_attention.query": cross + "EncDecAttention.q",
                "cross_attention.key_value": tuple(f"{cross}EncDecAttention.{part}" for part in "kv"),
                "cross_attention.output": cross + "EncDecAttention.o",
                "feed_forward_norm": mlp + "layer_norm",
                "feed_forward.expand": tuple(f"{mlp}DenseReluDense.{part}" for part in expand),
                "feed_forward.contract": mlp + "DenseReluDense.wo",
            }
            names |= {f"{stack}.blocks.{{}}.{ours}": theirs for ours, theirs in block.items()}
            names[f"{stack}.norm"] = f"{stack}.final_layer_norm"
        return names
