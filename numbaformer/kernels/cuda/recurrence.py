"""The loop through time of a simple RNN or an LSTM, forward and backward, in one launch a layer.

A block takes a few sequences of like length through every step in one direction, and a thread takes a unit
of each. States pass between threads through global memory, with a barrier after each step, so any count of
units works. Row -1 stands for a sequence that has no token at a step: it reads as 0, and is never written.
"""

from typing import Any, NamedTuple

from numbaformer.kernels import maths, protocol
from numbaformer.kernels.cuda.epilogue import RUN
from numbaformer.kernels.cuda.runtime.jit import for_tiles
from numbaformer.kernels.cuda.runtime.launch import (
    Activations,
    Floats,
    Gpu,
    Integers,
    Kernel,
    Variant,
    ceil_div,
)
from numbaformer.kernels.cuda.runtime.memory import DeviceArray, matrix
from numbaformer.kernels.cuda.simd.pointer import read, write
from numbaformer.kernels.cuda.simd.threads import BLOCK, barrier, block, thread
from numbaformer.kernels.cuda.simd.tile import Tile, across, down, fma, scalar, where

tanh, lstm, lstm_backward = for_tiles(maths.tanh), for_tiles(maths.lstm), for_tiles(maths.lstm_backward)

SEQUENCES = 2  # of a block. They share each weight that it loads; more would leave multiprocessors idle
_DEPTH = 32  # rows of the weight that a thread has in flight in the backward pass


class Direction(NamedTuple):
    weight: Floats
    gates: Activations
    cells: Activations
    previous: Activations
    outputs: Activations  # this direction's columns of the states, or of their gradient
    carried: Floats  # [sequences, units]: each cell or its gradient, kept from step to step in float32


def own_sequences(spans: Integers, order: Integers) -> tuple[Any, Any, Any, Any]:
    """Columns of the block's sequences, their first rows and their lengths; and the longest."""
    places = down(block()[0] * SEQUENCES, SEQUENCES)
    sequences = where(places < order.columns, read(order, 0, places), -1)
    lengths = read(spans, sequences, 1)
    return sequences, read(spans, sequences, 0), lengths, scalar(lengths[0])


def rows_at(step: Any, firsts: Tile, lengths: Tile) -> Any:
    rows = firsts + where(block()[1] == 0, step, lengths - 1 - step)
    return where((step >= 0) & (step < lengths), rows, -1)


def gate_columns(own: Direction, unit: Any, gates: int) -> Any:
    return across(0, gates) * own.weight.columns + unit


def add_product(sums: Tile, left: Tile, right: Tile) -> Any:
    for k in range(left.shape[1]):
        sums = fma(left[:, k : k + 1], right[k : k + 1], sums)
    return sums


def _each_gate(tile: Tile) -> list[Tile]:
    return [tile[:, gate : gate + 1] for gate in range(tile.shape[1])]


def _write_gates(own: Direction, rows: Tile, unit: Any, values: Any) -> None:
    for gate, value in enumerate(values):
        write(own.gates, rows, unit + own.weight.columns * gate, value)


def finish_step(own: Direction, z: Tile, rows: Tile, unit: Any, sequences: Tile, before: Tile) -> None:
    if z.shape[1] == 1:
        opened = [state := tanh(z)]
    else:
        opened, cell, state = lstm(_each_gate(z), before)
        write(own.cells, rows, unit, cell)
        write(own.carried, sequences, unit, cell)
    _write_gates(own, rows, unit, opened)
    write(own.outputs, rows, unit, state)


def undo_step(
    own: Direction, dstate: Tile, rows: tuple[Tile, Tile, Tile], unit: Any, sequences: Tile, gates: int
) -> None:
    earlier, present, later = rows
    opened = read(own.gates, present, gate_columns(own, unit, gates))
    if gates == 1:
        dz = [dstate * (1.0 - opened * opened)]
    else:
        cells = read(own.cells, earlier, unit), read(own.cells, present, unit)
        dcell = read(own.carried, where(later < 0, -1, sequences), unit)
        dz, dbefore = lstm_backward(_each_gate(opened), *cells, dstate, dcell)
        write(own.carried, sequences, unit, dbefore)
    _write_gates(own, present, unit, dz)


def recur_kernel(variant: Variant, gates: int) -> Kernel:
    def kernel(
        forwards: Direction,
        backwards: Direction,
        spans: Integers,
        order: Integers,
        first_states: Activations,
        first_cells: Activations,
    ) -> None:
        own = backwards if block()[1] else forwards
        sequences, firsts, lengths, longest = own_sequences(spans, order)
        units = own.weight.columns
        states, state_rows = first_states, sequences
        for step in range(longest):
            rows = rows_at(step, firsts, lengths)
            for unit in range(thread(), units, BLOCK):
                columns = gate_columns(own, unit, gates)
                z = read(own.gates, rows, columns)
                for k in range(0, units, RUN):
                    run = across(k, RUN)
                    z = add_product(
                        z, read(states, state_rows, run, RUN), read(own.weight, columns.T, run, RUN).T
                    )
                write(own.previous, rows, unit, read(states, state_rows, unit))
                before = read(own.carried, sequences, unit) if step else read(first_cells, sequences, unit)
                finish_step(own, z, rows, unit, sequences, before)
            states, state_rows = own.outputs, rows
            barrier()

    return Kernel(kernel)


def recur_backward_kernel(variant: Variant, gates: int) -> Kernel:
    def kernel(forwards: Direction, backwards: Direction, spans: Integers, order: Integers) -> None:
        own = backwards if block()[1] else forwards
        sequences, firsts, lengths, longest = own_sequences(spans, order)
        for step in range(longest - 1, -1, -1):
            rows, later = rows_at(step, firsts, lengths), rows_at(step + 1, firsts, lengths)
            for unit in range(thread(), own.weight.columns, BLOCK):
                dstate = read(own.outputs, rows, unit)
                for k in range(0, own.weight.rows, _DEPTH):
                    dz = read(own.gates, later, across(k, _DEPTH), RUN)
                    dstate = add_product(dstate, dz, read(own.weight, down(k, _DEPTH), unit))
                undo_step(
                    own, dstate, (rows_at(step - 1, firsts, lengths), rows, later), unit, sequences, gates
                )
            barrier()

    return Kernel(kernel)


def _launch(
    gpu: Gpu, definition: Any, problem: protocol.Recurrence, outputs: DeviceArray, *more: Any
) -> None:
    (rows, units), sequences = problem.directions[0].weight.data.shape, problem.order.shape[0]
    carried = [
        None if rows == units else gpu.memory.empty((sequences, units), "float32") for _ in problem.directions
    ]
    directions = [
        (
            *(*weight.data.matrix, *gates.matrix, *matrix(cells), *matrix(previous)),
            *(*outputs.columns(way * units, units), *matrix(carried[way])),
        )
        for way, (weight, gates, cells, previous) in enumerate(problem.directions)
    ]
    gpu.launch(
        (definition, units % RUN == 0, rows // units),
        (ceil_div(sequences, SEQUENCES), len(directions), 1),
        *(*directions[0], *directions[-1], *problem.spans.bounds.matrix, *problem.order.matrix, *more),
    )


def recur(gpu: Gpu, problem: protocol.Recurrence, out: DeviceArray) -> None:
    _launch(gpu, recur_kernel, problem, out, *matrix(problem.first_states), *matrix(problem.first_cells))


def recur_backward(gpu: Gpu, problem: protocol.Recurrence, dout: DeviceArray) -> None:
    _launch(gpu, recur_backward_kernel, problem, dout)
