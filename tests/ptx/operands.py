"""Operands as slots of the register file, and the closures that read and write them.

The register file is a list. Its arrays are never changed in place, so a move only copies a reference.
A step is a function of that list and the machine.
"""

import re

import numpy as np

from .errors import UnsupportedError
from .parse import literal

U16, U32, U64, S32, F32, F64, PRED = map(np.dtype, ("u2", "u4", "u8", "i4", "f4", "f8", bool))
SPECIAL = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%dynamic_smem_size",
]


def elements(operand):
    """The members of `{a, b}`, or a lone operand as a list."""
    return operand.strip("{}").split(",")


def unsigned(dtype):
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind in "if" else dtype


def only(modifiers, *known):
    """Refuse modifiers whose meaning would otherwise be dropped in silence."""
    for modifier in modifiers:
        if modifier not in known:
            raise UnsupportedError(f"unknown modifier .{modifier}")


def _recast(have, want):
    """Bits of one type as another, cut or extended as ld, st and cvt do. None if there is nothing to do."""
    if have == want:
        return None
    if have.itemsize == want.itemsize:
        return lambda value: value.view(want)
    bits, resized = (unsigned(have) if have.kind == "f" else have), unsigned(want)
    return lambda value: value.view(bits).astype(resized).view(want)


class Operands:
    def __init__(self, source, symbols):
        self.source = source
        self.symbols = symbols  # variable -> address in its space
        self.dtypes = source.registers | dict.fromkeys(SPECIAL, U32)
        self.slots = {name: slot for slot, name in enumerate(SPECIAL)}
        self.initial = [None] * len(SPECIAL)
        self.narrowest_shared = 16  # bytes; the race detector keeps a record for each cell of this size
        self._constants = {}

    def new_slot(self, value=None):
        self.initial.append(value)
        return len(self.initial) - 1

    def slot(self, register):
        if register not in self.slots:
            dtype = self.dtypes[register]
            poison = literal("-1", unsigned(dtype)).view(dtype)
            self.slots[register] = self.new_slot(poison)
        return self.slots[register]

    def _source(self, operand, dtype):
        if operand.startswith("!"):
            return self.slot(operand[1:]), np.logical_not
        if operand in self.dtypes:
            return self.slot(operand), _recast(self.dtypes[operand], dtype)
        if (operand, dtype) not in self._constants:
            try:
                value = literal(str(self.symbols.get(operand, operand)), dtype)
            except ValueError:
                raise UnsupportedError(f"unknown operand {operand}") from None
            self._constants[operand, dtype] = self.new_slot(value)
        return self._constants[operand, dtype], None

    def _destination(self, operand, dtype):
        if operand == "_":
            return self.new_slot(), None
        if operand not in self.dtypes:
            raise UnsupportedError(f"unknown register {operand}")
        return self.slot(operand), _recast(dtype, self.dtypes[operand])

    def reader(self, operand, dtype):
        slot, recast = self._source(operand, dtype)
        return (lambda r: recast(r[slot])) if recast else (lambda r: r[slot])

    def gather(self, operands, dtype):
        """A function of the registers and the count of lanes that gives [operands, lanes]."""
        readers = [self.reader(operand, dtype) for operand in operands]

        def read(r, lanes):
            rows = np.empty((len(readers), lanes), dtype)
            for i, reader in enumerate(readers):
                rows[i] = reader(r)
            return rows

        return read

    def scatter(self, operands, dtype):
        """A function of the registers and a value for each operand."""
        targets = [self._destination(operand, dtype) for operand in operands]

        def write(r, values):
            for i, (slot, recast) in enumerate(targets):
                r[slot] = recast(values[i]) if recast else values[i]

        return write

    def address(self, operand):
        """A reader of `[base + offset]`, which wraps at the width of the base register."""
        base, offset = re.fullmatch(r"\[([^+-]+)\+?(.*)\]", operand).groups()
        dtype = self.dtypes.get(base, U64)
        read = self.reader(base, dtype)
        if not offset:
            return read
        offset = literal(offset, dtype)
        return lambda r: read(r) + offset

    def apply(self, function, operands, dtypes):
        """The step `first operand = function(the others)`, given the type of each operand."""
        if len(operands) != len(dtypes):
            raise UnsupportedError(f"expected {len(dtypes)} operands")
        d, finish = self._destination(operands[0], dtypes[0])
        slots, recasts = zip(*map(self._source, operands[1:], dtypes[1:]), strict=True)
        if finish or any(recasts):
            readers = list(map(self.reader, operands[1:], dtypes[1:]))

            def step(r, machine):
                value = function(*[read(r) for read in readers])
                r[d] = finish(value) if finish else value

        elif len(slots) == 1:
            (a,) = slots

            def step(r, machine):
                r[d] = function(r[a])

        elif len(slots) == 2:
            a, b = slots

            def step(r, machine):
                r[d] = function(r[a], r[b])

        elif len(slots) == 3:
            a, b, c = slots

            def step(r, machine):
                r[d] = function(r[a], r[b], r[c])

        else:

            def step(r, machine):
                r[d] = function(*[r[slot] for slot in slots])

        return step
