"""Schedules: the share of the optimiser's `lr` to use at each step, counted from 1."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Schedule: TypeAlias = Callable[[int], float]


def linear_decay(warmup: int, steps: int, floor: float = 0.0) -> Schedule:
    """Up to the full rate over `warmup` steps, then straight down to `floor` just after step `steps`."""
    return partial(_warm_then, _line, warmup, steps, floor)


def cosine_decay(warmup: int, steps: int, floor: float = 0.0) -> Schedule:
    """The same warm-up, then half a cosine wave down to `floor`."""
    return partial(_warm_then, _cosine, warmup, steps, floor)


def inverse_square_root(warmup: int) -> Schedule:
    """The 2017 paper's schedule. Its own peak rate is `(width · warmup) ** -0.5`."""
    return partial(_inverse_square_root, max(1, warmup))


def _warm_then(decay: Callable[[float], float], warmup: int, steps: int, floor: float, step: int) -> float:
    if step <= warmup:
        return step / warmup
    return floor + (1 - floor) * decay(min(1.0, (step - warmup) / max(1, steps + 1 - warmup)))


def _line(progress: float) -> float:
    return 1 - progress


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _inverse_square_root(peak: int, step: int) -> float:
    return min(step / peak, math.sqrt(peak / step))
