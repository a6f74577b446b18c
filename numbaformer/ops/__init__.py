"""The ops that models are written in. Each has its checks, its forward and its backward in one file."""

from numbaformer.ops.attention import cross_attention, self_attention
from numbaformer.ops.concatenate import concatenate
from numbaformer.ops.cross_entropy import cross_entropy
from numbaformer.ops.custom import custom_op
from numbaformer.ops.elementwise import activate, add, dropout
from numbaformer.ops.embed import embed, embed_segments
from numbaformer.ops.feed_forward import feed_forward
from numbaformer.ops.layer_norm import layer_norm, rms_norm
from numbaformer.ops.linear import linear
from numbaformer.ops.pool import pool
from numbaformer.ops.recur import RecurrentWeights, recur
from numbaformer.ops.rotate import rotate
from numbaformer.ops.select import select
from numbaformer.ops.swiglu import swiglu

__all__ = [
    "RecurrentWeights",
    "activate",
    "add",
    "concatenate",
    "cross_attention",
    "cross_entropy",
    "custom_op",
    "dropout",
    "embed",
    "embed_segments",
    "feed_forward",
    "layer_norm",
    "linear",
    "pool",
    "recur",
    "rms_norm",
    "rotate",
    "select",
    "self_attention",
    "swiglu",
]
