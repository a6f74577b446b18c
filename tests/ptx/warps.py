"""Barriers, and what a warp does together: shuffles, votes, ldmatrix and mma.

The machine holds lanes back until their whole warp or block is there, so these see whole warps only.
In a fragment, lane 4g + t holds row g (of A and C) or column g (of B), and the t-th word along it.
"""

import numpy as np

from .errors import LaneError, UnsupportedError
from .operands import F32, PRED, S32, U16, U32, elements, only

FULL_WARP = 0xFFFFFFFF
MOST_FRAGMENTS = 32  # more than the operands of a warp's tile, each of which meets several others


def _check_members(operand, operands):
    read = operands.reader(operand, U32)

    def check(r, machine):
        members = read(r)
        if members.ndim or members != FULL_WARP:
            partial = machine.active.pick(members) != FULL_WARP
            if partial.any():
                lane = machine.active.lanes[partial.argmax()]
                raise LaneError("only the member mask of a full warp is supported", lane)

    return check


def barrier(instruction, operands):
    if instruction.modifiers == ["warp", "sync"]:
        check = _check_members(instruction.operands[0], operands)

        def step(r, machine):
            check(r, machine)
            machine.shared.sync_warps(machine.active.mask)

        return step
    only(instruction.modifiers, "cta", "sync", "aligned")
    if len(instruction.operands) != 1:
        raise UnsupportedError("a barrier for part of a block")
    return lambda r, machine: machine.shared.sync_blocks(
        machine.active.mask, machine.active.count == machine.running
    )


def shuffle(instruction, operands):
    _, mode, _ = instruction.modifiers
    only(instruction.modifiers, "sync", "bfly", "idx", "up", "down", "b32")
    target, *in_range = instruction.operands[0].split("|")
    dtype = operands.dtypes[target]
    read = operands.reader(instruction.operands[1], dtype)
    read_b, read_c = (operands.reader(operand, S32) for operand in instruction.operands[2:4])
    check = _check_members(instruction.operands[4], operands)
    write, write_in_range = operands.scatter([target], dtype), operands.scatter(in_range, PRED)
    lane = np.arange(32)
    routes = {}

    def route(b, c):
        b, segment = b & 31, c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        source = {"bfly": lane ^ b, "idx": lane & segment | b & ~segment, "up": lane - b, "down": lane + b}[
            mode
        ]
        valid = source >= bound if mode == "up" else source <= bound
        return np.where(valid, source, lane), valid

    def step(r, machine):
        check(r, machine)
        values, b, c = machine.everywhere(read(r)).reshape(-1, 32), read_b(r), read_c(r)
        if b.ndim or c.ndim:
            source, valid = route(*(machine.everywhere(x).reshape(-1, 32) for x in (b, c)))
            write(r, [np.take_along_axis(values, source, 1).ravel()])
        else:
            key = int(b), int(c)
            source, valid = routes.get(key) or routes.setdefault(key, route(b, c))
            write(r, [values.take(source, axis=1).ravel()])
        if in_range:
            write_in_range(r, [np.broadcast_to(valid, values.shape).ravel()])

    return step


def vote(instruction, operands):
    _, mode, _ = instruction.modifiers
    dtype, tally = {
        "any": (PRED, lambda votes: votes.any(axis=1)),
        "all": (PRED, lambda votes: votes.all(axis=1)),
        "ballot": (U32, lambda votes: np.packbits(votes, axis=1, bitorder="little").view(U32)),
    }[mode]
    target, source, members = instruction.operands
    read, write = operands.reader(source, PRED), operands.scatter([target], dtype)
    check = _check_members(members, operands)

    def step(r, machine):
        check(r, machine)
        write(r, [tally(machine.everywhere(read(r)).reshape(-1, 32)).repeat(32)])

    return step


def load_matrices(instruction, operands):
    """Lane 8m + i gives the address of row i of matrix m, and counts as that row's reader."""
    targets = elements(instruction.operands[0])
    count, transposed = len(targets), "trans" in instruction.modifiers
    only(
        instruction.modifiers, "sync", "aligned", "m8n8", f"x{count}", "trans", "shared", "shared::cta", "b16"
    )
    if not instruction.modifiers[-2].startswith("shared"):
        raise UnsupportedError("ldmatrix from a generic address")
    read, write = operands.address(instruction.operands[1]), operands.scatter(targets, U32)

    def step(r, machine):
        active = machine.active
        lanes = active.lanes.reshape(-1, 32)[:, : 8 * count].ravel()
        rows = machine.shared.load(machine.everywhere(read(r))[lanes], lanes, U16, 8)
        matrices = rows.reshape(-1, count, 8, 8).transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        words = np.ascontiguousarray(matrices).view(U32).reshape(count, -1)
        write(r, active.spread(words.T))

    return step


def widen_bfloat(halves):
    return (halves.astype(U32) << 16).view(F32)


WIDEN = {
    "bf16": lambda words: widen_bfloat(words.view(U16)),
    "f16": lambda words: words.view(np.float16).astype(F32),
    "tf32": lambda words: (words & 0xFFFFE000).view(F32),
}


def _fragment(registers, operands, kind, is_a):
    """A reader of A as [warps, 16, k] or of B as [warps, k, 8]."""
    slots = [operands.slot(register) for register in registers if register in operands.dtypes]
    read = operands.gather(registers, U32)

    def unpack(r, machine):
        words = read(r, machine.size)
        values, warps, halves = WIDEN[kind](words), machine.size // 32, len(registers) // (1 + is_a)
        if is_a:  # registers: the half of k, then the half of the rows
            return values.reshape(halves, 2, warps, 8, -1).transpose(2, 1, 3, 0, 4).reshape(warps, 16, -1)
        return values.reshape(halves, warps, 8, -1).transpose(1, 0, 3, 2).reshape(warps, -1, 8)

    def remembered(r, machine):
        values = [r[slot] for slot in slots]
        key = (kind, *map(id, values))
        if key not in machine.fragments:
            if len(machine.fragments) == MOST_FRAGMENTS:
                machine.fragments.clear()
            machine.fragments[key] = unpack(r, machine), values  # holding the values keeps their ids unique
        return machine.fragments[key][0]

    return remembered if len(slots) == len(registers) else unpack


def multiply_matrices(instruction, operands):
    kind = {
        "sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": "bf16",
        "sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": "tf32",
        "sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": "f16",
    }[".".join(instruction.modifiers)]
    d, a, b, c = map(elements, instruction.operands)
    if (len(d), len(a), len(b), len(c)) != ((4, 2, 1, 4) if kind == "f16" else (4, 4, 2, 4)):
        raise UnsupportedError("the wrong count of registers")
    read_a, read_b = _fragment(a, operands, kind, True), _fragment(b, operands, kind, False)
    read_c, write = operands.gather(c, F32), operands.scatter(d, F32)

    def step(r, machine):
        product = (read_a(r, machine) @ read_b(r, machine)).reshape(-1, 2, 32, 2)
        sums = read_c(r, machine.size)  # registers: the half of the rows, then the even or odd column
        sums += product.transpose(1, 3, 0, 2).reshape(4, -1)
        write(r, sums)

    return step


DECODERS = {
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
    "ldmatrix": load_matrices,
    "mma": multiply_matrices,
}
