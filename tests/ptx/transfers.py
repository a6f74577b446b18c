"""Instructions that move data to and from memory."""

import numpy as np

from .errors import LaneError, UnsupportedError
from .memory import LOCAL_WINDOW, SHARED_WINDOW, WINDOW, extent
from .operands import U32, U64, elements, only
from .parse import DTYPES

SPACES = {
    "global": "global",
    "const": "global",
    "shared": "shared",
    "shared::cta": "shared",
    "local": "local",
    "param": "param",
}
WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
HINTS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "weak")
BYTE = np.dtype(np.uint8)


def _without_hints(modifiers):
    return [
        modifier for modifier in modifiers if modifier not in HINTS and modifier[:3] not in ("L1:", "L2:")
    ]


def _access(instruction, operands, address, count):
    """The type of an ld or st, and a function that gives its memory and the active lanes' addresses."""
    *flags, kind = _without_hints(instruction.modifiers)
    only(flags, *SPACES, f"v{count}")
    space = next((SPACES[flag] for flag in flags if flag in SPACES), None)
    dtype, read = DTYPES[kind], operands.address(address)
    if space in ("shared", None):
        operands.narrowest_shared = min(operands.narrowest_shared, dtype.itemsize * count)

    def named(r, machine):
        return machine.spaces[space], machine.active.pick(read(r))

    def generic(r, machine):
        addresses = machine.active.pick(read(r))
        for name, window in WINDOWS.items():
            if addresses[0] // WINDOW == window:
                return machine.spaces[name], addresses - window * WINDOW
        return machine.spaces["global"], addresses

    return dtype, named if space else generic


def load(instruction, operands):
    targets, address = elements(instruction.operands[0]), instruction.operands[1]
    count = len(targets)
    dtype, locate = _access(instruction, operands, address, count)
    write = operands.scatter(targets, dtype)

    def step(r, machine):
        memory, addresses = locate(r, machine)
        write(r, machine.active.spread(memory.load(addresses, machine.active.lanes, dtype, count)))

    if "param" not in instruction.modifiers or instruction.reads:
        return step
    offset = int(operands.address(address)(operands.initial))
    return lambda r, machine: write(r, np.frombuffer(machine.arguments, dtype, count, offset))


def store(instruction, operands):
    sources = elements(instruction.operands[1])
    dtype, locate = _access(instruction, operands, instruction.operands[0], len(sources))
    read = operands.gather(sources, dtype)

    def step(r, machine):
        memory, addresses = locate(r, machine)
        lanes = machine.active.lanes
        memory.store(addresses, lanes, read(r, machine.size).T.take(lanes, axis=0))

    return step


def convert_address(instruction, operands):
    *flags, space, kind = instruction.modifiers
    only([*flags, kind], "to", "u64")
    if space == "param":
        raise UnsupportedError("a generic address of a parameter")
    start = WINDOWS.get(SPACES[space], 0) * WINDOW
    offset = np.uint64(-start % 2**64 if flags else start)
    return operands.apply(lambda address: address + offset, instruction.operands, [U64, U64])


def _start_copy(instruction, operands):
    target, source, size, *rest = instruction.operands
    size = int(size, 0)
    if size not in ((16,) if "cg" in instruction.modifiers else (4, 8, 16)) or len(rest) > 1:
        raise UnsupportedError("this size or form of copy")
    operands.narrowest_shared = min(operands.narrowest_shared, size)
    read_target, read_source = operands.address(target), operands.address(source)
    read_length = operands.reader(rest[0] if rest else str(size), U32)

    def step(r, machine):
        active, memory = machine.active, machine.spaces["global"]
        sources, lengths, lanes = active.pick(read_source(r)), active.pick(read_length(r)), active.lanes
        whole = lengths == size
        if whole.all():
            values = memory.load(sources, lanes, BYTE, size)
        else:
            values = np.zeros((len(lanes), size), BYTE)
            if whole.any():
                values[whole] = memory.load(sources[whole], lanes[whole], BYTE, size)
            if len(cut := np.flatnonzero(~whole & (lengths != 0))):
                values[cut] = _load_prefixes(memory, sources[cut], lanes[cut], lengths[cut], size)
        machine.shared.start_copy(active.pick(read_target(r)), lanes, values)

    return step


def _load_prefixes(memory, sources, lanes, lengths, size):
    """Only the first `lengths` bytes need to lie in an allocation; the rest are zeros."""
    if lengths.max() > size:
        raise LaneError(f"cp.async reads {lengths.max()} bytes of {size}", lanes[lengths.argmax()])
    extent(sources, lanes, size)
    values = np.zeros((len(lanes), size), BYTE)
    rows, columns = np.nonzero(np.arange(size) < lengths[:, None])
    values[rows, columns] = memory.load(sources[rows] + columns.astype(U64), lanes[rows], BYTE, 1)[:, 0]
    return values


def copy_async(instruction, operands):
    def commit(r, machine):
        machine.shared.commit_copies(machine.active.lanes)

    def wait_all(r, machine):
        commit(r, machine)
        machine.shared.finish_copies(machine.active.lanes, 0)

    match _without_hints(instruction.modifiers):
        case ["async", "shared" | "shared::cta", "global"]:
            return _start_copy(instruction, operands)
        case ["async", "commit_group"]:
            return commit
        case ["async", "wait_all"]:
            return wait_all
        case ["async", "wait_group"]:
            groups_left = int(instruction.operands[0], 0)
            return lambda r, machine: machine.shared.finish_copies(machine.active.lanes, groups_left)
    raise UnsupportedError("unknown instruction")


DECODERS = {"ld": load, "st": store, "cvta": convert_address, "cp": copy_async}
