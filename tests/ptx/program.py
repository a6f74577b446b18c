"""A parsed kernel as basic blocks of closures."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from . import floats, integers, transfers, warpgroups, warps
from .errors import LaneError, UnsupportedError
from .memory import MODULE_WINDOW, WINDOW
from .operands import PRED, Operands
from .parse import CARRY, parse
from .shared import SHARED_START


def _trap(instruction, operands):
    def step(r, machine):
        raise LaneError("the kernel trapped", machine.active.lanes[0])

    return step


DECODERS = (
    integers.DECODERS
    | floats.DECODERS
    | transfers.DECODERS
    | warps.DECODERS
    | warpgroups.DECODERS
    | {"trap": _trap}
)
JUMPS = ("bra", "ret", "exit")
BARRIERS = ("bar", "barrier")
TEAMS = {"shfl": 32, "vote": 32, "ldmatrix": 32, "mma": 32, "wgmma": 128}  # threads that run these together
EXIT = -1


@dataclass(slots=True)
class BasicBlock:
    instructions: list
    steps: list  # one for each instruction but a closing jump
    outputs: list[int]  # slots that it writes and that outlive it
    meeting: object  # its barrier or widest collective, which lanes wait for each other to reach
    condition: object  # reads the closing jump's guard, if it has one
    taken: int
    following: int


def team_size(instruction):
    """How many adjacent threads must arrive together; 0 for the whole block, and 1 for no meeting."""
    if instruction.opcode in BARRIERS:
        return 32 if "warp" in instruction.modifiers else 0
    return TEAMS.get(instruction.opcode, 1)


class Program:
    """Holds no state of a run or a device, so that drivers can share it."""

    def __init__(self, ptx):
        source = parse(ptx)
        self.name, self.target, self.most_threads = source.name, source.target, source.most_threads
        self.sizes = {"param": 0, "local": 0, "shared": SHARED_START}
        self.variables = b""  # the global and constant ones, as they start
        operands = Operands(source, self._place_variables(source.variables))
        self.blocks = _decode_blocks(source, operands)
        self.registers = operands.initial
        self.narrowest_shared = operands.narrowest_shared
        self.static_shared = self.sizes["shared"] - SHARED_START

    def _place_variables(self, variables):
        addresses = {}
        for name, space, alignment, size, initial in sorted(variables, key=lambda v: v.space == "dynamic"):
            if space in ("global", "const"):
                addresses[name] = MODULE_WINDOW * WINDOW + len(self.variables)
                self.variables += initial.ljust(size + -size % 16, b"\0")
                continue
            space, size = ("shared", 0) if space == "dynamic" else (space, size)
            addresses[name] = -(-self.sizes[space] // alignment) * alignment
            self.sizes[space] = addresses[name] + size
        return addresses


def _decode_blocks(source, operands):
    instructions = source.instructions
    starts = {0, len(instructions), *source.labels.values()}
    for i, instruction in enumerate(instructions):
        if instruction.opcode in JUMPS:
            starts.add(i + 1)
        elif instruction.opcode in BARRIERS:
            starts.update((i, i + 1))
    starts = sorted(starts)
    numbers = {start: number for number, start in enumerate(starts[:-1])} | {starts[-1]: EXIT}
    runs = [instructions[start:end] for start, end in pairwise(starts)]
    lasting, spare = _lasting_registers(runs), []
    accumulators = warpgroups.accumulators(instructions)
    blocks = []
    for run, end in zip(runs, starts[1:], strict=True):
        _share_slots(run, lasting, spare, operands)
        jump = run[-1] if run[-1].opcode in JUMPS else None
        taken = numbers[end]
        if jump:
            taken = numbers[source.labels[jump.operands[0]]] if jump.opcode == "bra" else EXIT
        meetings = [instruction for instruction in run if team_size(instruction) != 1]
        written = {name for instruction in run for name in instruction.writes}
        blocks.append(
            BasicBlock(
                instructions=run,
                steps=[_decode(each, operands, accumulators) for each in run if each is not jump],
                outputs=[operands.slot(name) for name in written & lasting],
                meeting=max(meetings, key=team_size, default=None),
                condition=operands.reader(jump.guard, PRED) if jump and jump.guard else None,
                taken=taken,
                following=numbers[end],
            )
        )
    return blocks


def _lasting_registers(runs):
    """The registers that some basic block reads before it writes them."""
    lasting = set()
    for run in runs:
        written = set()
        for instruction in run:
            lasting.update(name for name in instruction.reads if name not in written)
            written.update(instruction.writes)
    return lasting


def _share_slots(run, lasting, spare, operands):
    """Give temporaries the slots of dead ones, so that few arrays are alive and they stay in the cache."""
    mentions = [
        [name for name in dict.fromkeys(each.reads + each.writes) if name not in lasting] for each in run
    ]
    last_use = {name: i for i, names in enumerate(mentions) for name in names}
    seen = set()
    for i, names in enumerate(mentions):
        for name in names:
            if name not in seen:
                seen.add(name)
                operands.slots[name] = spare.pop() if spare else operands.new_slot()
        spare += [operands.slots[name] for name in names if last_use[name] == i]


def _decoder(instruction):
    if instruction.opcode in floats.ARITHMETIC and instruction.modifiers[-1:] in (["f32"], ["f64"]):
        return floats.arithmetic
    if CARRY in instruction.reads + instruction.writes:
        return integers.with_carry
    return DECODERS.get(instruction.opcode)


def _decode(instruction, operands, accumulators):
    decoder = _decoder(instruction)
    where = f"line {instruction.line}: `{instruction.text}`"
    if decoder is None:
        raise UnsupportedError(f"{where}: unknown instruction")
    try:
        step = decoder(instruction, operands)
    except UnsupportedError as error:
        raise UnsupportedError(f"{where}: {error}") from None
    except (KeyError, ValueError) as error:
        raise UnsupportedError(f"{where}: unknown form of {instruction.opcode}") from error
    step = warpgroups.watch(step, instruction, accumulators)
    return _guarded(step, instruction, operands) if instruction.guard else step


def _guarded(step, instruction, operands):
    read = operands.reader(instruction.guard, PRED)
    outputs = [operands.slot(name) for name in instruction.writes]
    team = team_size(instruction)

    def guarded(r, machine):
        outer = machine.active
        inner = outer.where(read(r))
        if inner is outer:
            step(r, machine)
        elif inner:
            if team != 1 and (stranded := inner.mask & ~machine.complete(inner.mask, instruction)).any():
                raise LaneError("divergence: the guard parts threads that must meet here", stranded.argmax())
            before = [r[slot] for slot in outputs]
            machine.active = inner
            step(r, machine)
            machine.active = outer
            for slot, old in zip(outputs, before, strict=True):
                r[slot] = np.where(inner.mask, r[slot], old)

    return guarded
