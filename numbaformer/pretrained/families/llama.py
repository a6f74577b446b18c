"""Llama (Touvron and others, 2023) and its kin, such as SmolLM2: RoPE, RMSNorm, SwiGLU and shared keys."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from numbaformer import nn
from numbaformer.core.module import Module
from numbaformer.core.tensor import Tensor
from numbaformer.nn import Config
from numbaformer.pretrained.family import DecoderFamily, Head
from numbaformer.pretrained.settings import SettingsFile


class Block(Module):
    def __init__(self, config: Config, rng: Generator, rope: nn.RoPE, mlp_bias: bool) -> None:
        self.attention = nn.MultiHeadAttention(
            config.width,
            config.heads,
            rng,
            key_heads=config.key_heads,
            head_size=config.head_size,
            bias=config.bias,
            causal=True,
            rotations=rope,
            attention_dropout=config.attention_dropout,
            dropout=config.dropout,
        )
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.feed_forward = nn.MLP(config.width, config.ffn_width, rng, "swiglu", mlp_bias, config.dropout)
        self.feed_forward_norm = nn.RMSNorm(config.width, config.norm_eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention(self.attention_norm(x), residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


class Llama(DecoderFamily):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        return nn.TokenEmbedding(config.vocab_size, config.width, rng, dropout=config.dropout)

    def decoder(self, config: Config, rng: Generator, cross: bool) -> nn.Layer:
        scaling = self.rope_scaling(config)
        rope = nn.RoPE(nn.rotations(config.max_length, config.head_size, config.rotary_base, scaling))
        blocks = [self.block(config, rng, rope) for _ in range(config.decoder_layers)]
        return nn.Sequential(blocks, nn.RMSNorm(config.width, config.norm_eps))

    def block(self, config: Config, rng: Generator, rope: nn.RoPE) -> Block:
        return Block(config, rng, rope, self.settings.get("mlp_bias", False))

    def _rope_settings(self) -> SettingsFile:
        name = "rope_scaling" if self.settings.get("rope_scaling", None) else "rope_parameters"
        rope = self.settings.within(name)
        rope.alias(type="rope_type")
        rope.require("partial_rotary_factor", 1.0)
        return rope

    def rope_scaling(self, config: Config) -> ArrayLike:
        """Llama 3 reaches further by slowing the pairs that turned only a few times in its first context."""
        rope = self._rope_settings()
        if rope.require("rope_type", "default", "llama3") == "default":
            return 1.0
        factor, low, high = (
            rope.positive(n, None) for n in ("factor", "low_freq_factor", "high_freq_factor")
        )
        name = "original_max_position_embeddings"  # at the top level it overrides the one beside the factors
        context = self.settings.positive(name, rope.get(name, config.max_length))
        wavelengths = 2 * np.pi * config.rotary_base ** (np.arange(0, config.head_size, 2) / config.head_size)
        kept = np.interp(context / wavelengths, [low, high], [0, 1])
        return 1 / (kept + (1 - kept) / factor)

    def read_config(self) -> Config:
        settings = self.settings
        width, heads = settings.get("hidden_size", 4096), settings.get("num_attention_heads", 32)
        settings.require("mlp_bias", False, True)
        settings.require("hidden_act", "silu", "swish")
        settings.ignore("original_max_position_embeddings")
        settings.require("rope_interleaved", False)
        settings.require("partial_rotary_factor", 1.0)
        settings.require("is_decoder", False, True)
        config = Config(
            vocab_size=settings.get("vocab_size", 32000),
            width=width,
            heads=heads,
            key_heads=settings.get("num_key_value_heads", heads),
            head_width=settings.get("head_dim", None),
            ffn_width=settings.get("intermediate_size", 11008),
            encoder_layers=0,
            decoder_layers=settings.get("num_hidden_layers", 32),
            activation="swiglu",
            norm="pre",
            rms_norm=True,
            norm_eps=settings.get("rms_norm_eps", 1e-6),
            bias=settings.get("attention_bias", False),
            max_length=settings.get("max_position_embeddings", 2048),
            positions="rotary",
            rotary_base=self._rope_settings().get("rope_theta", settings.get("rope_theta", 10000.0)),
            scale_embeddings=False,
            tie_embeddings=settings.get("tie_word_embeddings", False),
            dropout=0.0,
            attention_dropout=settings.get("attention_dropout", 0.0),
        )
        self.rope_scaling(config)  # to refuse bad settings now
        return config

    model_type, class_name, tokenizer_class, prefix = "llama", "Llama", "PreTrainedTokenizerFast", "model."
    names = {
        "embedding.table": "embed_tokens.weight",
        "decoder.blocks.{}.attention_norm": "layers.{}.input_layernorm",
        "decoder.blocks.{}.attention.query_key_value": tuple(
            "layers.{}.self_attn." + part for part in ("q_proj", "k_proj", "v_proj")
        ),
        "decoder.blocks.{}.attention.output": "layers.{}.self_attn.o_proj",
        "decoder.blocks.{}.feed_forward_norm": "layers.{}.post_attention_layernorm",
        "decoder.blocks.{}.feed_forward.expand": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "decoder.blocks.{}.feed_forward.contract": "layers.{}.mlp.down_proj",
        "decoder.norm": "norm",
    }
    heads = {"lm": Head("ForCausalLM", {"output": "lm_head.weight"})}
