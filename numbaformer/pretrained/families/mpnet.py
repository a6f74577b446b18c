"""MPNet (Song and others, 2020): RoBERTa's layers, with T5's bias by distance as well as its positions."""

from dataclasses import replace
from typing import Any

from numpy.random import Generator

from numbaformer import nn, ops
from numbaformer.core.module import Parameter
from numbaformer.models.encoder import SequencePredictor
from numbaformer.nn import Config
from numbaformer.pretrained.families.bert import Block
from numbaformer.pretrained.families.roberta import Roberta


class MpNet(Roberta):
    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        bias = ops.PositionBias(
            Parameter.zeros(32, config.heads), nn.distance_buckets(32, 128, both_ways=True)
        )
        blocks = [Block(config, rng) for _ in range(config.encoder_layers)]
        for block in blocks:
            block.attention.position_bias = bias
        return nn.Sequential(blocks)

    def read_config(self) -> Config:
        self.settings.require("relative_attention_num_buckets", 32)
        return replace(super().read_config(), vocab_size=self.settings.get("vocab_size", 30527), segments=0)

    def averaging(self, model: SequencePredictor) -> tuple[SequencePredictor, dict[str, Any]]:
        """The bias by distance reaches the added block too. Beside huge scores, rounding drops it."""
        twin, changes = super().averaging(model)
        config = model.config
        bias = twin.parameters()[f"encoder.blocks.{config.encoder_layers}.attention.query_key_value.bias"]
        values = bias.numpy()
        values[: 2 * config.width : config.head_size] = 2.0**30  # one feature of each head's query and key
        bias.assign(values)
        return twin, changes

    model_type, class_name, tokenizer_class, prefix = "mpnet", "MPNet", "MPNetTokenizer", "mpnet."
    can_average = False  # float16 cannot hold those scores
    names = {
        **Roberta.names,
        "encoder.blocks.{}.attention.query_key_value": tuple(
            "encoder.layer.{}.attention.attn." + part for part in "qkv"
        ),
        "encoder.blocks.{}.attention.output": "encoder.layer.{}.attention.attn.o",
        "encoder.blocks.{}.attention.position_bias.table": "encoder.relative_attention_bias.weight",
        "encoder.blocks.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
    }
