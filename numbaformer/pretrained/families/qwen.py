"""Qwen2 and Qwen3 (Yang and others, 2024 and 2025): Llama, with a bias or a norm on queries and keys."""

from dataclasses import replace

from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.module import Module
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.families.llama import Block, Llama


class QueryKeyNorm(Module):
    """RMSNorm of each head's query and key, which keeps attention's scores in bounds."""

    def __init__(self, config: Config) -> None:
        self.query = nn.RMSNorm(config.head_size, config.norm_eps)
        self.key = nn.RMSNorm(config.head_size, config.norm_eps)
        self.heads, self.size = config.heads, config.head_size
        self.key_heads = config.key_heads or config.heads

    def __call__(self, qkv: Tensor) -> Tensor:
        keys, values = self.heads * self.size, (self.heads + self.key_heads) * self.size  # where they start
        return ops.concatenate(
            ops.rms_norm(qkv[..., :keys], self.query.weight, eps=self.query.eps, heads=self.heads),
            ops.rms_norm(qkv[..., keys:values], self.key.weight, eps=self.key.eps, heads=self.key_heads),
            qkv[..., values:],
        )


class Qwen2(Llama):
    def block(self, config: Config, rng: Generator, rope: nn.RoPE) -> Block:
        block = Block(replace(config, bias=True), rng, rope, mlp_bias=False)
        block.attention.output = nn.Linear(config.heads * config.head_size, config.width, rng, bias=False)
        return block

    def read_config(self) -> Config:
        settings, config = self.settings, super().read_config()
        config = replace(config, max_length=settings.get("max_position_embeddings", 32768))
        settings.require("use_mrope", False)
        if self._has_a_sliding_window(config):
            raise InputError("use_sliding_window is not supported where it limits a layer (config.json)")
        return config

    def _has_a_sliding_window(self, config: Config) -> bool:
        """Most checkpoints name one that no layer uses, or that is as long as the context."""
        settings = self.settings
        settings.ignore("sliding_window")
        window = settings.values.get("sliding_window", 4096)
        is_on = settings.get("use_sliding_window", False) and window is not None
        usual = ["sliding_attention"] * (config.decoder_layers - settings.get("max_window_layers", 28))
        kinds = settings.get("layer_types", usual)
        return bool(is_on and window < config.max_length and "sliding_attention" in kinds)

    model_type, class_name, tokenizer_class = "qwen2", "Qwen2", "Qwen2Tokenizer"


class Qwen3(Qwen2):
    def block(self, config: Config, rng: Generator, rope: nn.RoPE) -> Block:
        block = Block(config, rng, rope, mlp_bias=False)
        block.attention.query_key_norm = QueryKeyNorm(config)
        return block

    def read_config(self) -> Config:
        return replace(super().read_config(), head_width=self.settings.get("head_dim", 128))

    model_type, class_name = "qwen3", "Qwen3"
    names = {
        **Llama.names,
        "decoder.blocks.{}.attention.query_key_norm.query": "layers.{}.self_attn.q_norm",
        "decoder.blocks.{}.attention.query_key_norm.key": "layers.{}.self_attn.k_norm",
    }
