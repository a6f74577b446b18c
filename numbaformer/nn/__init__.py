"""Layers and blocks: parameters and op calls, with no backward pass and no device in sight."""

from numbaformer.nn.blocks import Block, Stack
from numbaformer.nn.config import Config
from numbaformer.nn.layers import CrossAttention, Embedding, FeedForward, LayerNorm, Linear, SelfAttention

__all__ = [
    "Block",
    "Config",
    "CrossAttention",
    "Embedding",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "SelfAttention",
    "Stack",
]
