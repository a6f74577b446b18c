"""RoBERTa and XLM-RoBERTa (Liu and others, 2019; Conneau and others, 2019): BERT's layers, other heads."""

from dataclasses import replace

from numbaformer.nn import Config
from numbaformer.pretrained.families.bert import Bert
from numbaformer.pretrained.family import Head


class Roberta(Bert):
    def read_config(self) -> Config:
        self.settings.require("pad_token_id", self.first_position - 1)
        config = super().read_config()
        return replace(
            config,
            vocab_size=self.settings.get("vocab_size", 50265),
            max_length=config.max_length - self.first_position,
            pooler_dropout=config.classifier_dropout,
        )

    model_type, class_name, tokenizer_class, prefix = "roberta", "Roberta", "RobertaTokenizer", "roberta."
    first_position = 2  # they count on from the padding token's id
    names = {ours: theirs for ours, theirs in Bert.names.items() if ours != "pooler"}
    heads = {
        **Bert.heads,
        "mlm": Head(
            "ForMaskedLM",
            {
                "transform": "lm_head.dense",
                "transform_norm": "lm_head.layer_norm",
                "output": "lm_head.decoder.weight",
                "output_bias": "lm_head.decoder.bias",
            },
        ),
        "classify": Head(
            "ForSequenceClassification", {"pooler": "classifier.dense", "head": "classifier.out_proj"}
        ),
    }


class XlmRoberta(Roberta):
    model_type, class_name, tokenizer_class = "xlm-roberta", "XLMRoberta", "XLMRobertaTokenizer"
