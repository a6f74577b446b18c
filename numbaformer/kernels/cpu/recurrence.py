"""The loop through time of a simple RNN or an LSTM, forward and backward, in one launch a layer.

A task takes some sequences through every step in one direction, with their states side by side in scratch
memory. They are sorted longest first, so those that still have a token at any step are the leading rows. A
sequence's sums never depend on its neighbours, so the tasks may follow the thread count.
"""

from typing import NamedTuple

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.gemm.microkernel import (
    FETCHED,
    TILE,
    TWO_ROWS,
    UNROLL,
    Prefetch,
    Strided,
    microkernel,
    rank_one_update,
)
from numbaformer.kernels.cpu.gemm.storage import STORAGES, values_of
from numbaformer.kernels.cpu.runtime.launch import THREADS, Kernel, ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.blocks import clear
from numbaformer.kernels.cpu.simd.functions import inline, subroutine
from numbaformer.kernels.cpu.simd.pointer import (
    LINE,
    Floats,
    Integers,
    as_integers,
    load,
    load_part,
    prefetch,
    store,
    store_part,
)
from numbaformer.kernels.cpu.simd.target import MR, NR
from numbaformer.kernels.cpu.simd.tile import ROW, Tile, TileType, full
from numbaformer.kernels.protocol import Buffer, Recurrence

_MOST_SEQUENCES = 8 * MR  # of a task: enough to pay for a pass over the weights, and few enough for L2
_KC = 96  # the KC block: this much of a panel stays in L1 while the tiles pass it
_VANISHED = 1e-25  # a gradient that has faded to this becomes 0, before it slows GEMM as a denormal


class DirectionJob(NamedTuple):
    panels: Floats  # of weightᵀ forward, and of the weight backward
    gates: Floats
    cells: Floats  # absent in a simple RNN
    previous: Floats


class RecurrenceJob(NamedTuple):
    forwards: DirectionJob
    backwards: DirectionJob
    outputs: Floats  # [tokens, directions · units], or their gradient
    first_states: Floats
    first_cells: Floats
    spans: Integers
    order: Integers
    sequences: int
    tokens: int
    directions: int
    units: int
    gates: int  # columns: units, or 4 · units
    groups: int  # tasks to a direction. Group g has every `groups`th sequence of the order, from g on
    height: int  # of each matrix in scratch memory
    state_pitch: int
    gate_pitch: int

    def flop(self) -> float:
        return 2 * self.tokens * self.directions * self.units * self.gates


@inline
def _scratch(job: RecurrenceJob, scratch: Floats) -> tuple[Floats, Floats, Floats, Integers]:
    """For each sequence: its state, cell and gates, or their gradients, and the row of its present token."""
    size = job.height * job.state_pitch
    gates = scratch + 2 * size
    return scratch, scratch + size, gates, as_integers(gates + job.height * job.gate_pitch)


@inline
def _length(job: RecurrenceJob, group: int, member: int) -> int:
    place = group + member * job.groups
    return job.spans[2 * job.order[place] + 1] if place < job.sequences else 0


@subroutine
def _find_rows(job: RecurrenceJob, direction: int, group: int, step: int, rows: Integers) -> int:
    """List the tokens that the group reads at this step, and count them."""
    count = 0
    while step < _length(job, group, count):
        first = job.spans[2 * job.order[group + count * job.groups]]
        rows[count] = first + (_length(job, group, count) - 1 - step if direction else step)
        count += 1
    return count


@inline
def _accumulate(sums: Tile, shape: TileType, a: Strided, panel: Floats, depth: int, next_b: Floats) -> Tile:
    whole, later = depth // UNROLL * UNROLL, next_b + UNROLL // 2 * NR
    sums = microkernel(sums, shape, 0, whole, a, panel, Prefetch(next_b, NR), Prefetch(later, NR))
    for k in range(whole, depth):
        sums = rank_one_update(sums, shape, k, a, panel)
    return sums


@subroutine
def _gemm(
    a: tuple[Floats, int], panels: Floats, out: tuple[Floats, int], shape: tuple[int, int, int], step: int
) -> None:
    """out = A · panels. Every other step takes the panels in reverse, so it starts on cached ones."""
    (source, pitch), (target, out_pitch), (rows, columns, depth) = a, out, shape
    count, direction = (columns + NR - 1) // NR, 1 - step % 2 * 2
    for taken in range(count):
        column = (taken if direction > 0 else count - 1 - taken) * NR
        panel = panels + column * depth
        for start in range(0, max(1, depth), _KC):
            b, size = panel + start * NR, min(_KC, depth - start)
            following = b + size * NR if start + size < depth else panel + direction * depth * NR
            row, line = 0, 0
            while row < rows:
                # The first few tiles each fetch a column of lines of the next KC block.
                next_b = following + line if line < UNROLL // 2 * NR else b
                corner = Strided(source + (row * pitch + start), pitch, 1)
                place = target + (row * out_pitch + column)
                if rows - row > MR - 2:
                    sums = load(place, TILE, out_pitch) if start else full(0.0, TILE)
                    store(place, _accumulate(sums, TILE, corner, b, size, next_b), out_pitch)
                    row += MR
                else:
                    two = load(place, TWO_ROWS, out_pitch) if start else full(0.0, TWO_ROWS)
                    store(place, _accumulate(two, TWO_ROWS, corner, b, size, next_b), out_pitch)
                    row += 2
                line += FETCHED


@inline
def _load_gates(gates: Floats, units: int, count: int) -> tuple[Tile, Tile, Tile, Tile]:
    return (
        load_part(gates, ROW, count),
        load_part(gates + units, ROW, count),
        load_part(gates + 2 * units, ROW, count),
        load_part(gates + 3 * units, ROW, count),
    )


@inline
def _store_gates(gates: Floats, units: int, count: int, values: tuple[Tile, Tile, Tile, Tile]) -> None:
    for gate in range(4):
        store_part(gates + gate * units, values[gate], count)


@inline
def _prefetch_gates(gates: Floats, units: int, columns: int) -> None:
    for start in range(0, columns, units):
        prefetch(gates + start, ROW)


@Kernel
def _forward(job: RecurrenceJob, task: int, scratch: Floats) -> None:
    (direction, group), units, pitch = divmod(task, job.groups), job.units, job.state_pitch
    own = job.backwards if direction else job.forwards
    states, cells, sums, rows = _scratch(job, scratch)
    clear(scratch, pitch, 2 * job.height, pitch)
    if job.first_states:
        for member, place in enumerate(range(group, job.sequences, job.groups)):
            for j in range(0, units, NR):
                at, first = member * pitch + j, job.order[place] * units + j
                store(states + at, load_part(job.first_states + first, ROW, units - j))
                store(cells + at, load_part(job.first_cells + first, ROW, units - j if own.cells else 0))

    for step in range(_length(job, group, 0)):
        active = _find_rows(job, direction, group, step, rows)
        depth = units if (step > 0) | bool(job.first_states) else 0  # a state of zeros adds nothing
        _gemm((states, pitch), own.panels, (sums, job.gate_pitch), (active, job.gates, depth), step)
        for member in range(active):
            row, following = rows[member], rows[min(member + 1, active - 1)]
            for j in range(0, units, NR):
                at, count = member * pitch + j, units - j
                gates, recalled = own.gates + (row * job.gates + j), sums + (member * job.gate_pitch + j)
                _prefetch_gates(own.gates + (following * job.gates + j), units, job.gates)
                if own.previous:
                    store_part(own.previous + (row * units + j), load(states + at, ROW), count)
                if own.cells:
                    x, h = _load_gates(gates, units, count), _load_gates(recalled, units, count)
                    opened, cell, state = maths.lstm(
                        (x[0] + h[0], x[1] + h[1], x[2] + h[2], x[3] + h[3]), load(cells + at, ROW)
                    )
                    _store_gates(gates, units, count, opened)
                    store(cells + at, cell)
                    store_part(own.cells + (row * units + j), cell, count)
                else:
                    state = maths.tanh(load_part(gates, ROW, count) + load(recalled, ROW))
                    store_part(gates, state, count)
                store(states + at, state)
                store_part(job.outputs + ((row * job.directions + direction) * units + j), state, count)


@inline
def _unless_vanished(gradient: Tile) -> Tile:
    return maths.where(abs(gradient) < _VANISHED, 0.0, gradient)


@Kernel
def _backward(job: RecurrenceJob, task: int, scratch: Floats) -> None:
    (direction, group), units, pitch = divmod(task, job.groups), job.units, job.state_pitch
    own = job.backwards if direction else job.forwards
    dstates, dcells, dsums, rows = _scratch(job, scratch)
    # The GEMM goes a few rows past the active ones. Those stay 0, as a sequence's last step needs.
    clear(scratch, pitch, 2 * job.height, pitch)
    clear(dsums, job.gate_pitch, job.height, job.gates)

    for step in range(_length(job, group, 0) - 1, -1, -1):
        active = _find_rows(job, direction, group, step, rows)
        for member in range(active):
            row, following = rows[member], rows[min(member + 1, active - 1)]
            for j in range(0, units, NR):
                at, count = member * pitch + j, units - j
                gates, kept = own.gates + (row * job.gates + j), dsums + (member * job.gate_pitch + j)
                _prefetch_gates(own.gates + (following * job.gates + j), units, job.gates)
                prefetch(job.outputs + ((following * job.directions + direction) * units + j), ROW)
                dout = load_part(job.outputs + ((row * job.directions + direction) * units + j), ROW, count)
                dstate = dout + _unless_vanished(load(dstates + at, ROW))
                if own.cells:
                    prefetch(own.cells + ((following + 2 * direction - 1) * units + j), ROW)
                    before = own.cells + ((row + 2 * direction - 1) * units + j)
                    dgates, dcell = maths.lstm_backward(
                        _load_gates(gates, units, count),
                        load_part(before, ROW, count if step else 0),
                        load_part(own.cells + (row * units + j), ROW, count),
                        dstate,
                        load(dcells + at, ROW),
                    )
                    _store_gates(gates, units, count, dgates)
                    _store_gates(kept, units, count, dgates)
                    store(dcells + at, _unless_vanished(dcell))
                else:
                    state = load_part(gates, ROW, count)
                    dsum = dstate * (1.0 - state * state)
                    store_part(gates, dsum, count)
                    store(kept, dsum)
        if step:
            _gemm((dsums, job.gate_pitch), own.panels, (dstates, pitch), (active, units, job.gates), step)


class CutJob(NamedTuple):
    weight: Floats  # [depth, columns]
    panels: Floats
    depth: int
    columns: int


@Kernel
def _cut(job: CutJob, task: int, scratch: Floats) -> None:
    column = task * NR
    for k in range(job.depth):
        values = load_part(job.weight + (k * job.columns + column), ROW, job.columns - column)
        store(job.panels + (task * job.depth + k) * NR, values)


def _untransposed_panels(weight: Buffer) -> Buffer:
    depth, columns = weight.shape
    panels = empty((ceil_div(columns, NR), depth, NR))
    _cut(CutJob(weight, panels, depth, columns), len(panels))
    return panels


def _launch(
    kernel: Kernel[RecurrenceJob], problem: Recurrence, panels: list[Buffer], outputs: Buffer
) -> None:
    directions = [
        DirectionJob(packed, each.gates, each.cells, each.previous)
        for packed, each in zip(panels, problem.directions, strict=True)
    ]
    (gates, units), sequences = problem.directions[0].weight.shape, len(problem.order)
    at_once = ceil_div(THREADS.size, len(directions))
    groups = min(ceil_div(sequences, at_once * _MOST_SEQUENCES) * at_once, ceil_div(sequences, 2))
    height = ceil_div(sequences, max(1, groups)) + 1
    # An odd count of lines spreads a column of them over all the cache's sets.
    pitches = [(ceil_div(size, NR) * NR // LINE | 1) * LINE for size in (units, gates)]
    job = RecurrenceJob(
        directions[0],
        directions[-1],
        outputs,
        problem.first_states,
        problem.first_cells,
        problem.spans.bounds,
        problem.order,
        sequences,
        len(outputs),
        len(directions),
        units,
        gates,
        groups,
        height,
        *pitches,
    )
    kernel(job, groups * len(directions), height * (2 * pitches[0] + pitches[1] + 1))


def recur(problem: Recurrence, out: Buffer) -> None:
    _launch(
        _forward,
        problem,
        [STORAGES["float32"].packed(each.weight).panels for each in problem.directions],
        out,
    )


def recur_backward(problem: Recurrence, dout: Buffer) -> None:
    panels = [_untransposed_panels(values_of(each.weight)) for each in problem.directions]
    _launch(_backward, problem, panels, dout)
