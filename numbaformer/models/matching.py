"""The target of an `Encoder` that has a `sentence_pooling`."""

from numbaformer.losses import Match

__all__ = ["Match"]
