"""DistilBERT (Sanh and others, 2019): BERT's layers, with no segments and no dropout after attention."""

from numbaformer.nn import Config
from numbaformer.pretrained.families.bert import Bert
from numbaformer.pretrained.family import Head


class DistilBert(Bert):
    def read_config(self) -> Config:
        settings = self.settings
        settings.alias(hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers")
        settings.require("is_decoder", False)
        settings.ignore("sinusoidal_pos_embds")  # the file holds the table of positions either way
        return Config(
            vocab_size=settings.get("vocab_size", 30522),
            width=settings.get("dim", 768),
            heads=settings.get("n_heads", 12),
            ffn_width=settings.get("hidden_dim", 3072),
            encoder_layers=settings.get("n_layers", 6),
            decoder_layers=0,
            activation=settings.activation("activation", "gelu"),
            norm_eps=1e-12,
            max_length=settings.get("max_position_embeddings", 512),
            positions="learned",
            scale_embeddings=False,
            embedding_norm=True,
            tie_embeddings=settings.get("tie_word_embeddings", True),
            pooling="first",
            pooler="relu",
            dropout=settings.get("dropout", 0.1),
            drop_attention_output=False,
            attention_dropout=settings.get("attention_dropout", 0.1),
            classifier_dropout=settings.get("seq_classif_dropout", 0.2),
            tagger_dropout=settings.get("dropout", 0.1),
        )

    model_type, class_name, prefix = "distilbert", "DistilBert", "distilbert."
    names = {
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
    heads = {
        **Bert.heads,
        "mlm": Head(
            "ForMaskedLM",
            {
                "transform": "vocab_transform",
                "transform_norm": "vocab_layer_norm",
                "output": "vocab_projector.weight",
                "output_bias": "vocab_projector.bias",
            },
        ),
        "classify": Head("ForSequenceClassification", {"pooler": "pre_classifier", "head": "classifier"}),
    }
