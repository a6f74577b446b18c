"""RoBERTa and XLM-RoBERTa (Liu and others, 2019; Conneau and others, 2019): BERT with other heads."""

from dataclasses import replace

from numbaformer.models import Classifier, Encoder, MaskedLanguageModel, Tagger
from numbaformer.nn import Config
from numbaformer.pretrained.families import bert
from numbaformer.pretrained.family import Architecture, Options

_FIRST_POSITION = 2  # they count on from the padding token's id


def read_config(options: Options) -> Config:
    options.require("pad_token_id", _FIRST_POSITION - 1)
    config = bert.read_config(options)
    return replace(
        config,
        vocab_size=options.get("vocab_size", 50265),
        max_length=config.max_length - _FIRST_POSITION,
        pooler_dropout=config.classifier_dropout,
    )


_MASKED = {
    "transform": "lm_head.dense",
    "transform_norm": "lm_head.layer_norm",
    "output": "lm_head.decoder.weight",
    "output_bias": "lm_head.decoder.bias",
}
_ROBERTA = Architecture(
    "Roberta",
    "roberta.",
    read_config,
    bert.BODY,
    {
        Encoder: ("Model", {}),
        MaskedLanguageModel: ("ForMaskedLM", _MASKED),
        Classifier: (
            "ForSequenceClassification",
            {"pooler": "classifier.dense", "head": "classifier.out_proj"},
        ),
        Tagger: ("ForTokenClassification", {"head": "classifier"}),
    },
    "RobertaTokenizer",
    first_position=_FIRST_POSITION,
)

ARCHITECTURES = {
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(class_name="XLMRoberta", tokenizer_class="XLMRobertaTokenizer"),
}
