"""Whole tasks: train a model from files, load one, and use it on text."""

from numbaformer.pipeline.comparison import compare
from numbaformer.pipeline.distillation import distil
from numbaformer.pipeline.inspection import Inspection
from numbaformer.pipeline.loading import load
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.quantising import quantize
from numbaformer.pipeline.training import train

__all__ = ["Inspection", "Pipeline", "compare", "distil", "load", "quantize", "train"]
