"""Pictures of a model and of its training. Each is a matplotlib figure that needs no display."""

from numbaformer.plots.attention_maps import attention
from numbaformer.plots.evaluation import confusion, reliability
from numbaformer.plots.photographs import mistakes
from numbaformer.plots.position_table import positions
from numbaformer.plots.training_curves import history

__all__ = ["attention", "confusion", "history", "mistakes", "positions", "reliability"]
