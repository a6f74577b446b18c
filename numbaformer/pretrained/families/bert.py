"""BERT (Devlin and others, 2018)."""

from numbaformer.models import Classifier, Encoder, MaskedLanguageModel, Tagger
from numbaformer.nn import Config
from numbaformer.pretrained.family import Architecture, Options


def read_config(options: Options) -> Config:
    options.require("is_decoder", False)
    dropout = options.get("hidden_dropout_prob", 0.1)
    return Config(
        vocab_size=options.get("vocab_size", 30522),
        width=options.get("hidden_size", 768),
        heads=options.get("num_attention_heads", 12),
        ffn_width=options.get("intermediate_size", 3072),
        encoder_layers=options.get("num_hidden_layers", 12),
        decoder_layers=0,
        activation=options.activation("hidden_act", "gelu"),
        norm_eps=options.get("layer_norm_eps", 1e-12),
        max_length=options.get("max_position_embeddings", 512),
        positions="learned",
        segments=options.get("type_vocab_size", 2),
        scale_embeddings=False,
        embedding_norm=True,
        tie_embeddings=options.get("tie_word_embeddings", True),
        pooling="first",
        pooler="tanh",
        dropout=dropout,
        attention_dropout=options.get("attention_probs_dropout_prob", 0.1),
        classifier_dropout=options.get("classifier_dropout", dropout),
        tagger_dropout=options.get("classifier_dropout", dropout),
    )


BODY: dict[str, str | tuple[str, ...]] = {
    "embedding.table": "embeddings.word_embeddings.weight",
    "embedding.positions": "embeddings.position_embeddings.weight",
    "embedding.segments": "embeddings.token_type_embeddings.weight",
    "embedding.norm": "embeddings.LayerNorm",
    "encoder.blocks.{}.attention.query_key_value": tuple(
        "encoder.layer.{}.attention.self." + part for part in ("query", "key", "value")
    ),
    "encoder.blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
    "encoder.blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "encoder.blocks.{}.feed_forward.expand": "encoder.layer.{}.intermediate.dense",
    "encoder.blocks.{}.feed_forward.contract": "encoder.layer.{}.output.dense",
    "encoder.blocks.{}.feed_forward_norm": "encoder.layer.{}.output.LayerNorm",
}
_MASKED = {
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "output": "cls.predictions.decoder.weight",
    "output_bias": "cls.predictions.decoder.bias",
}

ARCHITECTURES = {
    "bert": Architecture(
        "Bert",
        "bert.",
        read_config,
        {**BODY, "pooler": "pooler.dense"},
        {
            Encoder: ("Model", {}),
            MaskedLanguageModel: ("ForMaskedLM", _MASKED),
            Classifier: ("ForSequenceClassification", {"head": "classifier"}),
            Tagger: ("ForTokenClassification", {"head": "classifier"}),
        },
        "BertTokenizer",
    )
}
