"""Layers and blocks: parameters and op calls, with no backward pass and no device in sight."""

from numbaformer.nn.blocks import (
    Block,
    CrossAttention,
    Embedding,
    FeedForward,
    SelfAttention,
    Sequential,
    Stack,
    make_embedding,
)
from numbaformer.nn.config import Config
from numbaformer.nn.embedding import RowEmbedding, TokenEmbedding, distance_buckets
from numbaformer.nn.heads import Head, Pooler, Transform
from numbaformer.nn.layers import MLP, EncoderDecoderAttention, MultiHeadAttention
from numbaformer.nn.linear import Layer, Linear
from numbaformer.nn.lora import LoRA
from numbaformer.nn.norms import LayerNorm, RMSNorm
from numbaformer.nn.recurrent import Recurrent, make_stack
from numbaformer.nn.rope import RoPE, rotations

__all__ = [
    "MLP", "Block", "Config", "CrossAttention", "Embedding", "EncoderDecoderAttention", "FeedForward",
    "Head", "Layer", "LayerNorm", "Linear", "LoRA", "MultiHeadAttention", "Pooler", "RMSNorm", "Recurrent",
    "RoPE", "RowEmbedding", "SelfAttention", "Sequential", "Stack", "TokenEmbedding", "Transform",
    "distance_buckets", "make_embedding", "make_stack", "rotations",
]  # fmt: skip
