"""The models. Each is written once, forward only; its run trains, decodes or exports it."""

from numbaformer.models.base import Backbone, Model
from numbaformer.models.classifier import Classifier
from numbaformer.models.encoder import Encoder
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.masked_language_model import MaskedLanguageModel
from numbaformer.models.scorer import Scorer
from numbaformer.models.seq2seq import Seq2Seq
from numbaformer.models.tagger import Tagger

__all__ = [
    "Backbone", "Classifier", "Encoder", "LanguageModel", "MaskedLanguageModel", "Model", "Scorer", "Seq2Seq",
    "Tagger",
]  # fmt: skip
