"""Layers and blocks: parameters and op calls, with no backward pass and no device in sight."""

from numbaformer.nn.blocks import Block, Stack
from numbaformer.nn.config import Config
from numbaformer.nn.embedding import Embedding, rotations
from numbaformer.nn.layers import CrossAttention, FeedForward, Linear, SelfAttention
from numbaformer.nn.norms import LayerNorm, RMSNorm
from numbaformer.nn.recurrent import Recurrent, make_stack

__all__ = [
    "Block",
    "Config",
    "CrossAttention",
    "Embedding",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "Recurrent",
    "SelfAttention",
    "Stack",
    "make_stack",
    "rotations",
]
