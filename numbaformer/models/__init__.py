"""The models. Each is written once, forward only; its run trains, decodes or exports it."""

from numbaformer.models.base import Model
from numbaformer.models.classifier import Classifier
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.seq2seq import Seq2Seq

__all__ = ["Classifier", "LanguageModel", "Model", "Seq2Seq"]
