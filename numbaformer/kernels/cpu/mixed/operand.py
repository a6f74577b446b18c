"""A matrix in int8 with block scales, laid out as GEMM reads it.

Each `GROUP` neighbours along k share a scale, so that an outlier coarsens only its own group. Both operands
are cut into panels a few lanes wide: a lane is a row of A, or a column of B. A panel holds one record for
each group, and a record has these rows, with a word for each lane:

    0 to 15  the levels, four to a word
    SCALE    the value of one level
    START    where the sums of A's products start, to take B's offset back out
"""

from typing import NamedTuple

from numbaformer.kernels.cpu.runtime.launch import ceil_div
from numbaformer.kernels.cpu.runtime.memory import empty
from numbaformer.kernels.cpu.simd.functions import inline
from numbaformer.kernels.cpu.simd.pointer import LINE, Floats
from numbaformer.kernels.cpu.simd.target import NR
from numbaformer.kernels.projections import MIXED_GROUP as GROUP

QUADS = GROUP // 4
SCALE, START, RECORD = QUADS, QUADS + 1, QUADS + 2
A_WIDTH, B_WIDTH = LINE, NR  # lanes in a panel


class Operand(NamedTuple):
    records: Floats  # [panels, groups, RECORD, width]; absent if the operand is not wanted
    lanes: int  # with the zeros that fill the last panel
    groups: int
    width: int
    is_signed: bool  # A is. The dot product wants B unsigned, so its levels have an offset
    is_stochastic: bool  # whether values are rounded at random, or to the nearest level


UNWANTED = Operand(None, 0, 0, LINE, False, False)


def _operand(lanes: int, k: int, width: int, is_signed: bool, is_stochastic: bool) -> Operand:
    lanes, groups = ceil_div(lanes, width) * width, ceil_div(k, GROUP)
    return Operand(empty((lanes * groups * RECORD,)), lanes, groups, width, is_signed, is_stochastic)


def a_operand(rows: int, k: int, is_stochastic: bool = False) -> Operand:
    """Room for a left operand."""
    return _operand(rows, k, A_WIDTH, True, is_stochastic)


def b_operand(columns: int, k: int, is_stochastic: bool = False) -> Operand:
    """Room for a right operand."""
    return _operand(columns, k, B_WIDTH, False, is_stochastic)


@inline
def record_at(operand: Operand, lane: int, group: int) -> Floats:
    """The lane's word in the first row of a group's record."""
    within = lane & (operand.width - 1)
    return operand.records + (((lane - within) * operand.groups + group * operand.width) * RECORD + within)
