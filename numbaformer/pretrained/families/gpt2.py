"""GPT-2 (Radford and others, 2019)."""

from numbaformer.models import LanguageModel
from numbaformer.nn import Config
from numbaformer.pretrained.family import Architecture, Options


def read_config(options: Options) -> Config:
    options.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
    options.alias(max_position_embeddings="n_positions")
    options.require("scale_attn_weights", True)
    options.require("scale_attn_by_inverse_layer_idx", False)
    options.require("is_decoder", False, True)
    width = options.get("n_embd", 768)
    return Config(
        vocab_size=options.get("vocab_size", 50257),
        width=width,
        heads=options.get("n_head", 12),
        ffn_width=options.get("n_inner", 4 * width),
        encoder_layers=0,
        decoder_layers=options.get("n_layer", 12),
        activation=options.activation("activation_function", "gelu_new"),
        norm="pre",
        norm_eps=options.get("layer_norm_epsilon", 1e-5),
        max_length=options.get("n_positions", 1024),
        positions="learned",
        scale_embeddings=False,
        tie_embeddings=options.get("tie_word_embeddings", True),
        dropout=options.get("resid_pdrop", 0.1),
        embedding_dropout=options.get("embd_pdrop", 0.1),
        attention_dropout=options.get("attn_pdrop", 0.1),
    )


_BODY = {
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

ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2",
        "transformer.",
        read_config,
        _BODY,
        {LanguageModel: ("LMHeadModel", {"output": "lm_head.weight"})},
        "GPT2Tokenizer",
        transposed=True,
    )
}
