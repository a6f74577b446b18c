"""Recurrence: a simple RNN or an LSTM, which carries a state along each sequence."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from numbaformer.core.decoding import Decoding
from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer, Direction, Epilogue, Recurrence
from numbaformer.ops.common import pass_back, project

GATES = {"lstm": 4, "rnn": 1}


class RecurrentWeights(NamedTuple):
    """One direction's. An LSTM's gates are in PyTorch's order: input, forget, candidate, output."""

    input: Parameter  # [gates · units, width]
    state: Parameter  # [gates · units, units]
    bias: Parameter | None = None


def count_gates(cell: str) -> int:
    if not isinstance(cell, str) or cell not in GATES:
        raise InputError(f"a recurrent cell must be one of {', '.join(GATES)}, not {cell!r}")
    return GATES[cell]


@op
def recur(x: Tensor, directions: Sequence[RecurrentWeights], *, cell: str = "lstm") -> Tensor:
    """Each token's state h, from z = x · inputᵀ + (the last h) · stateᵀ + bias. States start at 0.

    In an `rnn`, h = tanh(z); `maths.lstm` has an `lstm`'s. A second direction reads each sequence from its
    end, and its states lie beside the first's.
    """
    run, layout, x_width, x_gradient = x.run, x.layout, x.width, x.gradient
    backend, units = run.backend, _check(x, directions, count_gates(cell))
    input_backwards = []

    def prepare(weights: RecurrentWeights) -> Direction:
        gates = backend.empty((layout.tokens, GATES[cell] * units))
        input_backwards.append(project(run, x.data, weights.input, weights.bias, gates, Epilogue()))
        cells = backend.empty((layout.tokens, units)) if cell == "lstm" else None
        previous = backend.empty((layout.tokens, units)) if run.training else None
        return Direction(weights.state, gates, cells, previous)

    problem = Recurrence(tuple(map(prepare, directions)), layout.spans, layout.longest_first)
    out = backend.empty((layout.tokens, len(directions) * units))
    if isinstance(run, Decoding):
        if len(directions) > 1:
            raise InputError("only a one-way recurrence can be decoded; run an encoder in a plain Run")
        carried = [out, problem.directions[0].cells] if cell == "lstm" else [out]
        with run.resume(carried, layout) as firsts:
            backend.recur(Recurrence(problem.directions, problem.spans, problem.order, *firsts), out)
    else:
        backend.recur(problem, out)

    def backward(dout: Buffer) -> None:
        backend.recur_backward(problem, dout)
        for weights, direction, input_backward in zip(
            directions, problem.directions, input_backwards, strict=True
        ):
            dz = direction.gates
            backend.linear_weight_gradient(dz, direction.previous, weights.state, None)
            pass_back(backend, input_backward, dz, x_width, x_gradient)

    return run.record(Tensor(run, layout, out), backward, *chain(*directions))


def _check(x: Tensor, directions: Sequence[RecurrentWeights], gates: int) -> int:
    """Make sure that the weights suit x and one another, and return their count of units."""
    listed = isinstance(directions, Sequence) and all(isinstance(d, RecurrentWeights) for d in directions)
    if not listed or len(directions) not in (1, 2):
        raise InputError("directions must be a list of one or two RecurrentWeights")
    units = directions[0].state.shape[-1] if directions[0].state.shape else 0
    for weights in directions:
        x.run.check(weights.state, "the state's weight", (gates * units, units))
        x.run.check(weights.input, "the input's weight", (gates * units, x.width))
        x.run.check(weights.bias, "the bias", (gates * units,))
    return units
