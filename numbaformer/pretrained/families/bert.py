"""BERT (Devlin and others, 2018): an encoder with learned positions, and a LayerNorm after each residual."""

from typing import Any

from numpy.random import Generator

from numbaformer import nn
from numbaformer.core.module import Module, Parameter, Source
from numbaformer.core.tensor import Tensor
from numbaformer.core.tensor_files import Pending
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pretrained.family import Family, Head
from numbaformer.pretrained.mean_pooling import with_averaging_block

# transformers has two names for a masked language model's output bias, and files hold either or both.
_TWINS = {"cls.predictions.decoder.bias": "cls.predictions.bias", "lm_head.decoder.bias": "lm_head.bias"}


class Block(Module):
    def __init__(self, config: Config, rng: Generator) -> None:
        width, dropout = config.width, config.dropout
        self.attention = nn.MultiHeadAttention(
            width,
            config.heads,
            rng,
            attention_dropout=config.attention_dropout,
            dropout=dropout if config.drop_attention_output else 0.0,
        )
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.feed_forward = nn.MLP(width, config.ffn_width, rng, config.activation, dropout=dropout)
        self.feed_forward_norm = nn.LayerNorm(width, config.norm_eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention_norm(self.attention(x, residual=x))
        return self.feed_forward_norm(self.feed_forward(x, residual=x))


class Bert(Family):
    def embedding(self, config: Config, rng: Generator) -> nn.TokenEmbedding:
        return nn.TokenEmbedding(
            config.vocab_size,
            config.width,
            rng,
            positions=Parameter.zeros(config.max_length, config.width),
            segments=config.segments,
            norm=nn.LayerNorm(config.width, config.norm_eps),
            dropout=config.dropout,
        )

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        return nn.Sequential([Block(config, rng) for _ in range(config.encoder_layers)])

    def read_config(self) -> Config:
        settings = self.settings
        settings.require("is_decoder", False)
        settings.require("position_embedding_type", "absolute")
        dropout = settings.get("hidden_dropout_prob", 0.1)
        return Config(
            vocab_size=settings.get("vocab_size", 30522),
            width=settings.get("hidden_size", 768),
            heads=settings.get("num_attention_heads", 12),
            ffn_width=settings.get("intermediate_size", 3072),
            encoder_layers=settings.get("num_hidden_layers", 12),
            decoder_layers=0,
            activation=settings.activation("hidden_act", "gelu"),
            norm_eps=settings.get("layer_norm_eps", 1e-12),
            max_length=settings.get("max_position_embeddings", 512),
            positions="learned",
            segments=settings.get("type_vocab_size", 2),
            scale_embeddings=False,
            embedding_norm=True,
            tie_embeddings=settings.get("tie_word_embeddings", True),
            pooling="first",
            pooler="tanh",
            dropout=dropout,
            attention_dropout=settings.get("attention_probs_dropout_prob", 0.1),
            classifier_dropout=settings.get("classifier_dropout", dropout),
            tagger_dropout=settings.get("classifier_dropout", dropout),
        )

    def architectures(self) -> dict[str, str]:
        return {**super().architectures(), f"{self.class_name}ForPreTraining": "mlm"}

    def adapt(self, tensors: dict[str, Source]) -> dict[str, Source]:
        """The first checkpoints have TensorFlow's names for a norm's weights."""
        renamed = {}
        for name, source in tensors.items():
            name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
            name = name.replace("LayerNorm.beta", "LayerNorm.bias")
            renamed[name] = source
        for name, twin in _TWINS.items():
            if twin in renamed:
                renamed.setdefault(name, renamed.pop(twin))
        return renamed

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        return tensors | {twin: tensors[name] for name, twin in _TWINS.items() if name in tensors}

    def averaging(self, model: SequencePredictor) -> tuple[SequencePredictor, dict[str, Any]]:
        return with_averaging_block(self, model)

    model_type, class_name, tokenizer_class, prefix = "bert", "Bert", "BertTokenizer", "bert."
    can_average = True
    names = {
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
        "pooler": "pooler.dense",
    }
    heads = {
        "embed": Head("Model", {}),
        "mlm": Head(
            "ForMaskedLM",
            {
                "transform": "cls.predictions.transform.dense",
                "transform_norm": "cls.predictions.transform.LayerNorm",
                "output": "cls.predictions.decoder.weight",
                "output_bias": "cls.predictions.decoder.bias",
            },
        ),
        "classify": Head("ForSequenceClassification", {"head": "classifier"}),
        "tag": Head("ForTokenClassification", {"head": "classifier"}),
    }
