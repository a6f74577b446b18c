"""DistilBERT (Sanh and others, 2019): BERT with no segments."""

from numbaformer.models import Classifier, Encoder, MaskedLanguageModel, Tagger
from numbaformer.nn import Config
from numbaformer.pretrained.family import Architecture, Options


def read_config(options: Options) -> Config:
    options.alias(hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers")
    options.require("is_decoder", False)
    options.require("sinusoidal_pos_embds", False)
    return Config(
        vocab_size=options.get("vocab_size", 30522),
        width=options.get("dim", 768),
        heads=options.get("n_heads", 12),
        ffn_width=options.get("hidden_dim", 3072),
        encoder_layers=options.get("n_layers", 6),
        decoder_layers=0,
        activation=options.activation("activation", "gelu"),
        norm_eps=1e-12,
        max_length=options.get("max_position_embeddings", 512),
        positions="learned",
        scale_embeddings=False,
        embedding_norm=True,
        tie_embeddings=options.get("tie_word_embeddings", True),
        pooling="first",
        pooler="relu",
        dropout=options.get("dropout", 0.1),
        drop_attention_output=False,
        attention_dropout=options.get("attention_dropout", 0.1),
        classifier_dropout=options.get("seq_classif_dropout", 0.2),
        tagger_dropout=options.get("dropout", 0.1),
    )


_BODY: dict[str, str | tuple[str, ...]] = {
    "embedding.table": "embeddings.word_embeddings.weight",
    "embedding.positions": "embeddings.position_embeddings.weight",
    "embedding.norm": "embeddings.LayerNorm",
    "encoder.blocks.{}.attention.query_key_value": tuple(
        "transformer.layer.{}.attention." + part for part in ("q_lin", "k_lin", "v_lin")
    ),
    "encoder.blocks.{}.attention.output": "transformer.layer.{}.attention.out_lin",
    "encoder.blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
    "encoder.blocks.{}.feed_forward.expand": "transformer.layer.{}.ffn.lin1",
    "encoder.blocks.{}.feed_forward.contract": "transformer.layer.{}.ffn.lin2",
    "encoder.blocks.{}.feed_forward_norm": "transformer.layer.{}.output_layer_norm",
}
_MASKED = {
    "transform": "vocab_transform",
    "transform_norm": "vocab_layer_norm",
    "output": "vocab_projector.weight",
    "output_bias": "vocab_projector.bias",
}

ARCHITECTURES = {
    "distilbert": Architecture(
        "DistilBert",
        "distilbert.",
        read_config,
        _BODY,
        {
            Encoder: ("Model", {}),
            MaskedLanguageModel: ("ForMaskedLM", _MASKED),
            Classifier: ("ForSequenceClassification", {"pooler": "pre_classifier", "head": "classifier"}),
            Tagger: ("ForTokenClassification", {"head": "classifier"}),
        },
        "BertTokenizer",
    )
}
