"""GPT-2 (Radford and others, 2019): a decoder with learned positions, and a LayerNorm before each layer."""

from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.nn import Config
from numbaformer.pretrained.family import DecoderFamily, Head


class Block(Module):
    def __init__(self, config: Config, rng: Generator) -> None:
        width, dropout = config.width, config.dropout
        self.attention = nn.MultiHeadAttention(
            width, config.heads, rng, causal=True, attention_dropout=config.attention_dropout, dropout=dropout
        )
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.feed_forward = nn.MLP(width, config.ffn_width, rng, config.activation, dropout=dropout)
        self.feed_forward_norm = nn.LayerNorm(width, config.norm_eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention(self.attention_norm(x), residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


class Gpt2(DecoderFamily):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        positions, dropout = Parameter.zeros(config.max_length, config.width), config.embedding_dropout or 0.0
        return nn.TokenEmbedding(config.vocab_size, config.width, rng, positions=positions, dropout=dropout)

    def decoder(self, config: Config, rng: Generator, cross: bool) -> nn.Layer:
        blocks = [Block(config, rng) for _ in range(config.decoder_layers)]
        return nn.Sequential(blocks, nn.LayerNorm(config.width, config.norm_eps))

    def read_config(self) -> Config:
        settings = self.settings
        settings.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
        settings.alias(max_position_embeddings="n_positions")
        settings.require("scale_attn_weights", True)
        settings.require("scale_attn_by_inverse_layer_idx", False)
        settings.require("is_decoder", False, True)
        width = settings.get("n_embd", 768)
        return Config(
            vocab_size=settings.get("vocab_size", 50257),
            width=width,
            heads=settings.get("n_head", 12),
            ffn_width=settings.get("n_inner", 4 * width),
            encoder_layers=0,
            decoder_layers=settings.get("n_layer", 12),
            activation=settings.activation("activation_function", "gelu_new"),
            norm="pre",
            norm_eps=settings.get("layer_norm_epsilon", 1e-5),
            max_length=settings.get("n_positions", 1024),
            positions="learned",
            scale_embeddings=False,
            tie_embeddings=settings.get("tie_word_embeddings", True),
            dropout=settings.get("resid_pdrop", 0.1),
            embedding_dropout=settings.get("embd_pdrop", 0.1),
            attention_dropout=settings.get("attn_pdrop", 0.1),
        )

    model_type, class_name, tokenizer_class, prefix = "gpt2", "GPT2", "GPT2Tokenizer", "transformer."
    transposed = True
    names = {
        "embedding.table": "wte.weight",
        "embedding.positions": "wpe.weight",
        "decoder.blocks.{}.attention_norm": "h.{}.ln_1",
        "decoder.blocks.{}.attention.query_key_value": "h.{}.attn.c_attn",
        "decoder.blocks.{}.attention.output": "h.{}.attn.c_proj",
        "decoder.blocks.{}.feed_forward_norm": "h.{}.ln_2",
        "decoder.blocks.{}.feed_forward.expand": "h.{}.mlp.c_fc",
        "decoder.blocks.{}.feed_forward.contract": "h.{}.mlp.c_proj",
        "decoder.norm": "ln_f",
    }
    heads = {"lm": Head("LMHeadModel", {"output": "lm_head.weight"})}
