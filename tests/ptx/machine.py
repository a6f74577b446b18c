"""Runs a batch of blocks, with a lane for each thread.

Lanes at the same basic block run together, the earliest block first, which rejoins them after a branch.
A basic block computes in every lane. Only memory accesses heed the mask as they go; the registers that
outlive the block are restored in the idle lanes at its end.
"""

from functools import cached_property

import numpy as np

from .errors import KernelError, LaneError
from .memory import PrivateMemory, poisoned
from .operands import SPECIAL, U32
from .program import BARRIERS, EXIT, team_size
from .shared import SharedMemory
from .warpgroups import Multiplies


class Lanes:
    """A set of lanes that is not empty."""

    def __init__(self, mask, count):
        self.mask, self.count = mask, count
        self.full = count == len(mask)

    @cached_property
    def lanes(self):
        return self.mask.nonzero()[0]

    def where(self, condition):
        """Those in which the condition holds: this very set if it is all of them, and None if none."""
        if not condition.ndim:
            return self if condition else None
        mask = condition if self.full else condition & self.mask
        count = np.count_nonzero(mask)
        if count == self.count:
            return self
        return Lanes(mask, count) if count else None

    def union(self, other):
        return Lanes(self.mask | other.mask, self.count + other.count) if other else self

    def pick(self, value):
        """A register's value in each of these lanes."""
        if not value.ndim:
            return np.full(self.count, value)
        return value if self.full else value[self.lanes]

    def spread(self, values):
        """[these lanes, count] as [count, all lanes]."""
        if self.full:
            return np.ascontiguousarray(values.T)
        rows = np.zeros((values.shape[1], len(self.mask)), values.dtype)
        rows[:, self.lanes] = values.T
        return rows


class Machine:
    def __init__(self, program, memory, grid, block_numbers, threads, shared_bytes, arguments):
        self.program, self.threads, self.arguments = program, threads, arguments
        blocks = len(block_numbers)
        self.size = self.running = blocks * threads
        self.alive = np.ones(self.size, bool)
        self.active = Lanes(self.alive, self.size)
        self.fragments = {}  # mma operands that are already unpacked
        self.multiplies = Multiplies(self.size)
        shared_size = program.static_shared + shared_bytes
        self.shared = SharedMemory(blocks, threads, shared_size, program.narrowest_shared)
        local_stride = len(poisoned(program.sizes["local"]))
        parameters = np.frombuffer(arguments + bytes(-len(arguments) % 16), np.uint8)
        self.spaces = {
            "global": memory,
            "shared": self.shared,
            "local": PrivateMemory(
                "local", poisoned(self.size * local_stride), program.sizes["local"], local_stride
            ),
            "param": PrivateMemory("parameter", parameters, len(arguments), 0),
        }
        self.block_indices = np.array(np.unravel_index(block_numbers, grid, order="F"), U32)
        thread = np.tile(np.arange(threads, dtype=U32), blocks)
        block = [axis[0] if axis.min() == axis.max() else axis.repeat(threads) for axis in self.block_indices]
        special = [thread, 0, 0, threads, 1, 1, *block, *grid, thread & 31, shared_bytes]
        self.registers = [*map(np.uint32, special), *program.registers[len(SPECIAL) :]]

    def everywhere(self, value):
        return value if value.ndim else np.full(self.size, value)

    def complete(self, mask, instruction):
        """The lanes whose whole team is in the mask. Barriers do not wait for threads that have exited."""
        team = team_size(instruction) or self.threads
        if self.threads % team:
            return np.zeros_like(mask)
        present = mask | ~self.alive if instruction.opcode in BARRIERS else mask
        return present.reshape(-1, team).all(axis=1).repeat(team)

    def run(self, instruction_limit):
        blocks = self.program.blocks
        ready, waiting = {0: self.active}, {}  # basic block -> the lanes before it
        while ready or waiting:
            if not ready:
                ready[self._released(waiting)] = None
            number = min(ready)
            block, active = blocks[number], ready.pop(number)
            if block.meeting:
                active = self._meet(number, active, waiting)
                if not active:
                    continue
            instruction_limit -= len(block.instructions)
            if instruction_limit < 0:
                raise self._error(block.instructions[-1], active.lanes[0], "runaway loop")
            for target, lanes in self._execute(block, active):
                if target == EXIT:
                    self.alive = self.alive & ~lanes.mask
                    self.running -= lanes.count
                else:
                    ready[target] = lanes.union(ready.get(target))

    def _meet(self, number, arriving, waiting):
        """The lanes that may enter this basic block now. The others are left waiting."""
        present = arriving.union(waiting.pop(number, None)) if arriving else waiting.pop(number)
        meeting = self.program.blocks[number].meeting
        if present.full and self.threads % (team_size(meeting) or 1) == 0:
            return present
        complete = self.complete(present.mask, meeting)
        if early := present.where(~complete):
            waiting[number] = early
        return present.where(complete)

    def _released(self, waiting):
        """A basic block whose lanes were waiting only for threads that have since exited."""
        for number, lanes in waiting.items():
            if lanes.where(self.complete(lanes.mask, self.program.blocks[number].meeting)):
                return number
        number = min(waiting)
        message = "divergence: other threads that must meet here never arrive"
        raise self._error(self.program.blocks[number].meeting, waiting[number].lanes[0], message)

    def _execute(self, block, active):
        """Run a basic block, and return where its lanes go next."""
        r, self.active = self.registers, active
        before = [(slot, r[slot]) for slot in block.outputs] if active.count < self.running else ()
        try:
            for step in block.steps:
                step(r, self)
        except LaneError as error:
            raise self._error(block.instructions[block.steps.index(step)], error.lane, error) from None
        condition = block.condition(r) if block.condition else np.True_
        unset = self.program.registers
        for slot, old in before:
            if old is not unset[slot] and old is not r[slot]:
                r[slot] = np.where(active.mask, r[slot], old)
        taken = active.where(condition)
        if taken is active or not taken:
            return [(block.taken if taken else block.following, active)]
        return [(block.taken, taken), (block.following, active.where(~condition))]

    def _error(self, instruction, lane, message):
        block, thread = divmod(lane, self.threads)
        index = tuple(self.block_indices[:, block].tolist())
        return KernelError(
            f"{message}\n  in thread {thread} of block {index}\n"
            f"  at line {instruction.line}: `{instruction.text}`\n  of {self.program.name}"
        )
