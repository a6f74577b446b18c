"""From a teacher and plain texts to a small, fast student. `run.py` has the stages, in order."""

from numbaformer.pipeline.distillation.run import distil

__all__ = ["distil"]
