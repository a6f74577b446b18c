"""Moved to `sampling_parameters.py`."""

from numbaformer.inference.sampling_parameters import GREEDY
from numbaformer.inference.sampling_parameters import SamplingParameters as Strategy

__all__ = ["GREEDY", "Strategy"]
