"""Losses that a `Trainer` can take in place of a model's own."""

from numbaformer.losses.base import LossFunction
from numbaformer.losses.labels import multi_hot, multi_label, weighted
from numbaformer.losses.matching import Match, contrastive

__all__ = ["LossFunction", "Match", "contrastive", "multi_hot", "multi_label", "weighted"]
