"""Schedules: the share of the optimiser's `lr` to use at each step, counted from 1."""

import math
from collections.abc import Callable
from typing import TypeAlias

Schedule: TypeAlias = Callable[[int], float]


def linear_decay(warmup: int, steps: int, floor: float = 0.0) -> Schedule:
    """Up to the full rate over `warmup` steps, then straight down to `floor` just after step `steps`."""
    return _warm_then(lambda progress: 1 - progress, warmup, steps, floor)


def cosine_decay(warmup: int, steps: int, floor: float = 0.0) -> Schedule:
    """The same warm-up, then half a cosine wave down to `floor`."""
    return _warm_then(lambda progress: (1 + math.cos(math.pi * progress)) / 2, warmup, steps, floor)


def inverse_square_root(warmup: int) -> Schedule:
    """The 2017 paper's schedule. Its own peak rate is `(width · warmup) ** -0.5`."""
    peak = max(1, warmup)
    return lambda step: min(step / peak, math.sqrt(peak / step))


def _warm_then(decay: Callable[[float], float], warmup: int, steps: int, floor: float) -> Schedule:
    def share(step: int) -> float:
        if step <= warmup:
            return step / warmup
        return floor + (1 - floor) * decay(min(1.0, (step - warmup) / max(1, steps + 1 - warmup)))

    return share
