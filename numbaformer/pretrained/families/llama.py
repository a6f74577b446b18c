"""Llama (Touvron and others, 2023), and the models that share its code, such as SmolLM2."""

from numbaformer.errors import InputError
from numbaformer.models import LanguageModel
from numbaformer.nn import Config
from numbaformer.pretrained.family import Architecture, Options


def read_config(options: Options) -> Config:
    width, heads = options.get("hidden_size", 4096), options.get("num_attention_heads", 32)
    if (bias := options.get("attention_bias", False)) != options.get("mlp_bias", False):
        raise InputError("attention_bias and mlp_bias are supported only when they are equal")
    options.require("hidden_act", "silu", "swish")
    options.require("head_dim", width // max(1, heads))
    options.require("rope_scaling", None)
    options.require("rope_interleaved", False)
    options.require("partial_rotary_factor", 1.0)
    options.require("is_decoder", False, True)
    rope = options.get("rope_parameters", {})
    base = rope.get("rope_theta", options.get("rope_theta", 10000.0))
    options.require(
        "rope_parameters", {}, {"rope_type": "default"}, {"rope_type": "default", "rope_theta": base}
    )
    return Config(
        vocab_size=options.get("vocab_size", 32000),
        width=width,
        heads=heads,
        key_heads=options.get("num_key_value_heads", heads),
        ffn_width=options.get("intermediate_size", 11008),
        encoder_layers=0,
        decoder_layers=options.get("num_hidden_layers", 32),
        activation="swiglu",
        norm="pre",
        rms_norm=True,
        norm_eps=options.get("rms_norm_eps", 1e-6),
        bias=bias,
        max_length=options.get("max_position_embeddings", 2048),
        positions="rotary",
        rotary_base=base,
        scale_embeddings=False,
        tie_embeddings=options.get("tie_word_embeddings", False),
        dropout=0.0,
        attention_dropout=options.get("attention_dropout", 0.0),
    )


_BODY: dict[str, str | tuple[str, ...]] = {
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

ARCHITECTURES = {
    "llama": Architecture(
        "Llama",
        "model.",
        read_config,
        _BODY,
        {LanguageModel: ("ForCausalLM", {"output": "lm_head.weight"})},
        "PreTrainedTokenizerFast",
    )
}
