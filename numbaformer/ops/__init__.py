"""The ops that models are written in. Each has its checks, its forward and its backward in one file."""

from numbaformer.ops.arithmetic import arithmetic as arithmetic
from numbaformer.ops.attention import PositionBias, cross_attention, self_attention
from numbaformer.ops.contrastive import contrastive
from numbaformer.ops.cross_entropy import cross_entropy
from numbaformer.ops.custom import custom_op
from numbaformer.ops.elementwise import activate, add, dropout
from numbaformer.ops.embed import embed, embed_positions, embed_segments
from numbaformer.ops.features import concatenate
from numbaformer.ops.feed_forward import feed_forward
from numbaformer.ops.layer_norm import layer_norm, rms_norm
from numbaformer.ops.linear import linear
from numbaformer.ops.pointwise_losses import binary_cross_entropy, soft_cross_entropy, squared_error
from numbaformer.ops.pool import pool
from numbaformer.ops.position_cross_entropy import position_cross_entropy
from numbaformer.ops.recur import RecurrentWeights, recur
from numbaformer.ops.reduce import l2_normalise, mean, sum_features, total
from numbaformer.ops.rotate import rotate
from numbaformer.ops.sampled_cross_entropy import sampled_cross_entropy
from numbaformer.ops.select import scatter, select
from numbaformer.ops.softmax import softmax
from numbaformer.ops.swiglu import swiglu
from numbaformer.ops.unfold import unfold

__all__ = [
    "PositionBias", "RecurrentWeights", "activate", "add", "binary_cross_entropy", "concatenate",
    "contrastive", "cross_attention", "cross_entropy", "custom_op", "dropout", "embed", "embed_positions",
    "embed_segments", "feed_forward", "l2_normalise", "layer_norm", "linear", "mean", "pool",
    "position_cross_entropy", "recur", "rms_norm", "rotate", "sampled_cross_entropy", "scatter", "select",
    "self_attention", "soft_cross_entropy", "softmax", "squared_error", "sum_features", "swiglu", "total",
    "unfold",
]  # fmt: skip
