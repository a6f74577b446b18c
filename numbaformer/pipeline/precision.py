"""`--precision auto`: the fastest precision that has been shown to keep the score of this kind of job.

`bench/races/precisions.py` has the evidence.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.core.run import Training
from numbaformer.kernels import get_backend
from numbaformer.pipeline.plan import Plan
from numbaformer.training.settings import AUTO, Settings, TrainingPrecision

_LEAST_WIDTH = 128  # of a model that int8 makes faster
_TRIAL_TOKENS = 128
_LEAST_COSINE = 0.9  # between a gradient in int8 and in float32


def opening_precision(settings: Settings) -> TrainingPrecision:
    """The precision in which to open the device and load a model. On the CPU, `auto` is settled later."""
    if settings.precision != AUTO:
        return settings.precision
    return "bfloat16" if settings.device == "cuda" else "float32"


def choose_precision(plan: Plan) -> Plan:
    """The plan with `auto` settled, so that `run.toml` records the choice and a resumed run keeps it."""
    if plan.settings.precision != AUTO:
        return plan
    precision, notes = opening_precision(plan.settings), []
    if _suits_int8(plan):
        if plan.settings.from_ and not _int8_cosine(plan) >= _LEAST_COSINE:
            notes = ["Training in float32, since 8 bits would distort this model's gradients."]
        else:
            precision = "int8"
    if precision != "float32":
        notes = [f"Products are in {precision}, and weights in float32. --precision float32 is slower."]
    return plan._replace(settings=replace(plan.settings, precision=precision), notes=plan.notes + notes)


def _suits_int8(plan: Plan) -> bool:
    """A Transformer of ours that reads text. A correction is left out, since it must change very little."""
    config, settings = plan.blueprint.config, plan.settings
    is_proven = plan.task.reads_text and not (
        config.recurrence or plan.blueprint.builder or settings.rehearse
    )
    return is_proven and config.width >= _LEAST_WIDTH and get_backend(settings.device).has_quick_int8


def _int8_cosine(plan: Plan) -> float:
    """A trained model may have outliers that 8 bits cannot hold, so try a few rows in both precisions.

    The gradient of the lowest trained matrix has been through every layer, forward and backward.
    """
    trained = [each for each in plan.model.parameters().values() if each.trainable]
    matrices = [each for each in trained if len(each.shape) == 2 and not each.is_table]
    if not matrices:
        return 1.0
    # Of an adapter's two matrices, only one has a gradient at first.
    watched = matrices[:2]
    for parameter in trained:
        parameter.trainable = any(parameter is each for each in watched)
    try:
        exact, rounded = (_gradient(plan, watched, precision) for precision in ("float32", "int8"))
    finally:
        for parameter in trained:
            parameter.trainable, parameter.grad = True, None
        get_backend(plan.settings.device).trim()
    lengths = float(np.linalg.norm(exact) * np.linalg.norm(rounded))
    return float(exact @ rounded) / lengths if lengths else 1.0


def _gradient(plan: Plan, watched: list[Parameter], precision: str) -> NDArray[np.float64]:
    examples = plan.dataset.train
    count = max(2, int(_TRIAL_TOKENS // examples.tokens.mean()))
    count = min(count, plan.settings.batch_size or count)
    batch = next(examples.batches(replace(plan.settings, batch_size=count, batch_tokens=None)))
    run = Training(plan.settings.device, precision)
    loss_of = plan.setup.loss or type(plan.model).loss
    for parameter in watched:
        parameter.zero_gradient()
    loss_of(plan.model, run, batch.inputs, batch.targets, 0.0, None).backward()
    return np.concatenate([each.gradient().ravel() for each in watched]).astype(np.float64)
