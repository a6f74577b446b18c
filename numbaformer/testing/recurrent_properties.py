"""Properties of the recurrence: simple RNNs and LSTMs, one way and both, and resumed from a state."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from numbaformer import reference
from numbaformer.kernels.protocol import Direction, Recurrence
from numbaformer.testing.trial import Array, HeldWeight, Property, Trial

_GAIN = 0.5  # the weights' spectral radius. Below 1, rounding fades from step to step, and so has a bound
_ECHO = 3.0  # what one step's rounding, and all that lingers from earlier steps, may add up to


def _direction(trial: Trial, weight: HeldWeight, projected: Array, keeps_previous: bool) -> Direction:
    tokens, (rows, units) = len(projected), weight.values.shape
    gates = trial.backend.upload(projected.astype(np.float32))
    cells = trial.output(tokens, units) if rows > units else None
    return Direction(weight, gates, cells, trial.output(tokens, units) if keeps_previous else None)


def _problem(trial: Trial, directions: Sequence[Direction], lengths: Sequence[int]) -> Recurrence:
    return Recurrence(tuple(directions), trial.spans(lengths), trial.integers(np.argsort(lengths)[::-1]))


def _rows(lengths: Sequence[int]) -> list[Array]:
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def through_time(
    gates: int, trial: Trial, lengths: Sequence[int], units: int, directions: int = 1, magnitude: float = 1.0
) -> None:
    tokens = sum(lengths)
    weights = [trial.weight(gates * units, units, deviation=_GAIN / units**0.5) for _ in range(directions)]
    projected = trial.normal(directions, tokens, gates * units, deviation=magnitude)
    parts = [_direction(trial, weight, x, True) for weight, x in zip(weights, projected, strict=True)]
    problem, out = _problem(trial, parts, lengths), trial.output(tokens, directions * units)
    dout = trial.normal(tokens, directions * units)
    trial.backend.recur(problem, out)
    trial.backend.recur_backward(problem, trial.input(dout))

    found = np.hsplit(trial.backend.download(out), directions)
    for way, (weight, part, dy) in enumerate(zip(weights, parts, np.hsplit(dout, directions), strict=True)):
        states, previous, dz = np.zeros(dy.shape), np.zeros(dy.shape), np.zeros(projected[way].shape)
        for forwards in _rows(lengths):
            rows = forwards[::-1] if way else forwards
            states[rows], backward = reference.recurrent(projected[way, rows], weight.values)
            previous[rows[1:]], dz[rows] = states[rows[:-1]], backward(dy[rows])[0]
        size = _ECHO * abs(states).max(initial=0)
        trial.compare(f"out in direction {way}", found[way], states, terms=size, stored=size)
        trial.expect(f"previous in direction {way}", part.previous, previous, terms=size, stored=size)
        size = _ECHO * max(abs(dz).max(initial=0), abs(dy).max(initial=0))
        trial.expect(f"the gradient in direction {way}", part.gates, dz, terms=size, stored=size)


def resumed(trial: Trial, gates: int, lengths: Sequence[int], units: int) -> None:
    """Each sequence goes on from its own state, and a changed weight shows."""
    weight = trial.weight(gates * units, units, deviation=_GAIN / units**0.5)
    states, cells = trial.normal(2, len(lengths), units)
    for turn in ("first", "second"):
        projected, out = trial.normal(sum(lengths), gates * units), trial.output(sum(lengths), units)
        problem = _problem(trial, [_direction(trial, weight, projected, False)], lengths)._replace(
            first_states=trial.input(states), first_cells=trial.input(cells) if gates > 1 else None
        )
        trial.backend.recur(problem, out)
        expected = [
            reference.recurrent(projected[rows], weight.values, state, cell)[0]
            for rows, state, cell in zip(_rows(lengths), states, cells, strict=True)
        ]
        trial.expect(f"the {turn} out", out, np.concatenate(expected), terms=_ECHO, stored=_ECHO)
        trial.rewrite(weight)


_FIXED = [
    {"lengths": [3, 0, 5, 1, 2], "units": 11, "directions": 2},
    {"lengths": [9], "units": 5},
    {"lengths": [0, 0], "units": 1},
    {"lengths": [2, 1], "units": 3, "directions": 2, "magnitude": 30.0},
    {"lengths": [2, 0, 3, 1] * 14, "units": 67, "directions": 2},
    {"lengths": [40], "units": 128, "magnitude": 1e-3},
]

PROPERTIES = {
    "lstm": Property(partial(through_time, 4), [{"lengths": [4, 2], "units": 16, "directions": 2}, *_FIXED]),
    "rnn": Property(partial(through_time, 1), _FIXED),
    "recur_resumed": Property(
        resumed,
        [
            {"gates": 4, "lengths": [1, 0, 3, 1, 1], "units": 9},
            {"gates": 1, "lengths": [1, 2], "units": 13},
            {"gates": 4, "lengths": [1, 1], "units": 8},
            {"gates": 1, "lengths": [1], "units": 259},
        ],
    ),
}
