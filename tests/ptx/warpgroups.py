"""Hopper's asynchronous multiply by a warpgroup of 128 threads, from shared memory swizzled by 128 bytes.

A descriptor holds, in units of 16 bytes, a start (bits 0-13), a leading offset (16-29) and a stride
offset (32-45); bits 62-63 are 1 for this swizzle. With i along M or N, element (i, k) lies at

    K-major:   start + (i // 8) * stride + (i % 8) * 128 + 2 * k
    MN-major:  start + (i // 64) * leading + (k // 8) * stride + (k % 8) * 128 + 2 * (i % 64)

after bits 7-9 of that address are XORed into bits 4-6. Warp w holds rows 16w to 16w + 15 of the result,
four registers for every eight columns, laid out as those of mma are.
"""

import re

import numpy as np

from .errors import LaneError, UnsupportedError
from .operands import F32, PRED, U32, U64, elements, only
from .warps import widen_bfloat

WARPGROUP = 128
FIELD = 0x3FFF
OFFSET_FIELDS = FIELD | FIELD << 16 | FIELD << 32
SWIZZLE_128 = 1 << 62


class Multiplies:
    """The multiplies in flight. A ticket is the number, from 1, of the group that a multiply belongs to."""

    def __init__(self, lanes):
        self.fenced = np.zeros(lanes, bool)
        self.committed = np.zeros(lanes, np.int32)
        self.retired = np.zeros(lanes, np.int32)
        self.held = []  # (each warpgroup's first lane, its ticket, the rows of shared memory that it reads)
        self.tickets = {}  # register -> for each lane, the ticket of the multiply that fills it

    def assign(self, registers, tickets, active):
        merged = {}
        for register in registers:
            old = self.tickets.get(register, 0)
            if id(old) not in merged:
                merged[id(old)] = old, np.where(active.mask, tickets, old)
            self.tickets[register] = merged[id(old)][1]

    def wait(self, machine, groups_left):
        lanes = machine.active.lanes
        self.retired[lanes] = np.maximum(self.retired[lanes], self.committed[lanes] - groups_left)
        held, self.held = self.held, []
        for leaders, tickets, rows in held:
            due = tickets <= self.retired[leaders]
            if due.any():
                machine.shared.release(rows[due], leaders[due], leaders[due] + WARPGROUP - 1)
            if not due.all():
                self.held.append((leaders[~due], tickets[~due], rows[~due]))
        if not self.held:
            self.tickets.clear()


def accumulators(instructions):
    """The registers that a multiply fills, and those that they are moved to."""
    found = {name for each in instructions if each.opcode == "wgmma" for name in each.writes}
    moves = [each for each in instructions if each.opcode == "mov"] if found else []
    while more := {name for move in moves if found.intersection(move.reads) for name in move.writes} - found:
        found |= more
    return found


def watch(step, instruction, watched):
    """Refuse to use an accumulator before its wait. Moves pass, since the assembler removes them."""
    reads = [name for name in instruction.reads if name in watched]
    writes = [name for name in instruction.writes if name in watched]
    if instruction.opcode == "wgmma" or not (reads or writes):
        return step

    def watched_step(r, machine):
        state, active = machine.multiplies, machine.active
        if state.held:
            tickets = 0
            for name in reads:
                tickets = np.maximum(tickets, state.tickets.get(name, 0))
            if instruction.opcode != "mov" and (early := active.where(tickets > state.retired)):
                raise LaneError("use of an accumulator before its wgmma.wait_group", early.lanes[0])
            state.assign(writes, tickets, active)
        step(r, machine)

    return watched_step


def _operand(operand, operands, extent, mn_major):
    """A reader of [warpgroups, extent, 16], which also gives the rows of shared memory that it holds."""
    read = operands.reader(operand, U64)
    if mn_major:  # the first element of each run of 16 bytes
        k, i = (axis.ravel() for axis in np.mgrid[:16, :extent:8])
        leadings, strides, offsets = i // 64, k // 8, k % 8 * 128 + i % 64 * 2
    else:
        i, k = (axis.ravel() for axis in np.mgrid[:extent, :16:8])
        leadings, strides, offsets = 0, i // 8, i % 8 * 128 + k * 2

    def load(r, machine, leaders):
        everyone = machine.active.pick(read(r)).reshape(-1, WARPGROUP)
        descriptors = everyone[:, :1].astype(np.int64)
        if (differs := everyone != everyone[:, :1]).any():
            raise LaneError("a descriptor differs within a warpgroup", machine.active.lanes[differs.argmax()])
        if (unknown := descriptors & ~OFFSET_FIELDS != SWIZZLE_128).any():
            message = "a descriptor is not in the 128-byte swizzle with a base offset of 0"
            raise LaneError(message, leaders[unknown.argmax()])
        start, leading, stride = ((descriptors >> shift & FIELD) * 16 for shift in (0, 16, 32))
        addresses = start + leadings * leading + strides * stride + offsets
        halves, rows = machine.shared.hold(addresses ^ (addresses >> 7 & 7) << 4, leaders)
        values = widen_bfloat(halves)
        return values.reshape(-1, 16, extent).mT if mn_major else values.reshape(-1, extent, 16), rows

    return load


def _from_registers(operand, operands):
    """The same for A in four registers, which are laid out as those of mma are."""
    read = operands.gather(elements(operand), U32)

    def load(r, machine, leaders):
        halves = read(r, machine.size).T.take(machine.active.lanes, axis=0).view(np.uint16)
        # [warpgroup, warp, g, t, half of the depth, half of the rows, column of the pair]
        values = widen_bfloat(halves).reshape(-1, 4, 8, 4, 2, 2, 2).transpose(0, 1, 5, 2, 4, 3, 6)
        return values.reshape(-1, 64, 16), np.empty((len(leaders), 0), np.intp)

    return load


def _multiply(instruction, operands):
    shape = re.fullmatch(
        r"mma_async.sync.aligned.m64n(\d+)k16.f32.bf16.bf16", ".".join(instruction.modifiers)
    )
    registers, n = elements(instruction.operands[0]), int(shape[1]) if shape else 0
    if n not in range(8, 257, 8) or len(registers) != n // 2:
        raise UnsupportedError("this shape, type or count of registers")
    _, a, b, keep, sign_a, sign_b, *transposes = instruction.operands
    only([sign_a, sign_b], "1", "-1")
    only(transposes, "0", "1")
    if a.startswith("{"):
        (transpose_b,) = transposes
        load_a = _from_registers(a, operands)
    else:
        transpose_a, transpose_b = transposes
        load_a = _operand(a, operands, 64, transpose_a == "1")
    load_b = _operand(b, operands, n, transpose_b == "1")
    read_keep = operands.reader(keep, PRED)
    read, write = operands.gather(registers, F32), operands.scatter(registers, F32)

    def step(r, machine):
        state, active = machine.multiplies, machine.active
        if early := active.where(~state.fenced):
            raise LaneError("wgmma.mma_async before any wgmma.fence", early.lanes[0])
        leaders = active.lanes[::WARPGROUP]
        (left, rows_a), (right, rows_b) = load_a(r, machine, leaders), load_b(r, machine, leaders)
        product = left @ right.mT if sign_a == sign_b else -left @ right.mT
        # [warpgroup, warp, half of its rows, g, eight columns, t, column of the pair]
        fragments = product.reshape(-1, 4, 2, 8, n // 8, 4, 2).transpose(4, 2, 6, 0, 1, 3, 5)
        sums = active.spread(fragments.reshape(n // 2, -1).T)
        np.add(sums, read(r, machine.size), out=sums, where=read_keep(r))
        write(r, sums)
        state.held.append((leaders, state.committed[leaders] + 1, np.hstack([rows_a, rows_b])))
        state.assign(registers, state.committed + 1, active)

    return step


def warpgroup(instruction, operands):
    def fence(r, machine):
        machine.multiplies.fenced |= machine.active.mask

    def commit(r, machine):
        machine.multiplies.committed += machine.active.mask

    if operands.source.target != "sm_90a":
        raise UnsupportedError("wgmma needs .target sm_90a")
    match instruction.modifiers:
        case ["fence", "sync", "aligned"]:
            return fence
        case ["commit_group", "sync", "aligned"]:
            return commit
        case ["wait_group", "sync", "aligned"]:
            groups_left = int(instruction.operands[0], 0)
            return lambda r, machine: machine.multiplies.wait(machine, groups_left)
    return _multiply(instruction, operands)


def proxy_fence(instruction, operands):
    if instruction.modifiers not in (["proxy", "async"], ["proxy", "async", "shared::cta"]):
        raise UnsupportedError("unknown instruction")
    return lambda r, machine: machine.shared.fence_proxy(machine.active.mask)


DECODERS = {"wgmma": warpgroup, "fence": proxy_fence}
