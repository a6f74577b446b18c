"""Integer, bit and predicate instructions."""

import operator
from functools import reduce

import numpy as np

from .errors import UnsupportedError
from .operands import PRED, U32, U64, elements, only, unsigned
from .parse import CARRY, DTYPES, TAKE_CARRY

LOW_HALF = np.uint64(0xFFFFFFFF)

# Their bits do not depend on the sign, so they run on the unsigned values that registers hold.
SIGNLESS = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
SIGNED = {
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}


def simple(instruction, operands):
    (kind,) = instruction.modifiers
    if instruction.opcode in SIGNLESS:
        function, dtype = SIGNLESS[instruction.opcode], unsigned(DTYPES[kind])
    else:
        function, dtype = SIGNED[instruction.opcode], DTYPES[kind]
    return operands.apply(function, instruction.operands, [dtype] * len(instruction.operands))


def _high_64(a, b):
    x, y = a.view(U64), b.view(U64)
    x0, x1, y0, y1 = x & LOW_HALF, x >> 32, y & LOW_HALF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & LOW_HALF)) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


def multiply(instruction, operands):
    part, kind = instruction.modifiers
    only([part], "lo", "hi", "wide")
    dtype = unsigned(DTYPES[kind]) if part == "lo" else DTYPES[kind]
    wide = np.dtype(f"{dtype.kind}{min(8, 2 * dtype.itemsize)}")
    result = wide if part == "wide" else dtype

    def whole(a, b):
        return a.astype(wide) * b.astype(wide)

    def high(a, b):
        return (whole(a, b) >> 8 * dtype.itemsize).astype(dtype)

    product = {"lo": operator.mul, "wide": whole, "hi": _high_64 if wide == dtype else high}[part]
    if instruction.opcode == "mul":
        return operands.apply(product, instruction.operands, [result, dtype, dtype])
    dtypes = [result, dtype, dtype, result]
    return operands.apply(lambda a, b, c: product(a, b) + c, instruction.operands, dtypes)


def with_carry(instruction, operands):
    """The multi-word arithmetic with which libdevice reduces large angles."""
    only(instruction.modifiers, "lo", "hi", "cc", "u32")
    *terms, last = (operands.reader(operand, U32) for operand in instruction.operands[1:])
    carry = operands.reader(CARRY if instruction.opcode in TAKE_CARRY else "0", PRED)
    write, write_carry = (
        operands.scatter(instruction.operands[:1], U32),
        operands.scatter(instruction.writes[1:], PRED),
    )
    combine, half = SIGNLESS.get(instruction.opcode[:3], operator.add), 32 * ("hi" in instruction.modifiers)

    def step(r, machine):
        first = reduce(operator.mul, (term(r).astype(U64) for term in terms)) >> half & LOW_HALF
        total = combine(first, last(r).astype(U64) + carry(r))
        write(r, [total.astype(U32)])
        write_carry(r, [total > LOW_HALF])

    return step


def shift(instruction, operands):
    """NumPy, like PTX, shifts everything out when the count passes the width."""
    (kind,) = instruction.modifiers
    dtype = DTYPES[kind]
    move = operator.lshift if instruction.opcode == "shl" else operator.rshift
    if dtype == U32 or instruction.operands[2].isdigit():
        return operands.apply(move, instruction.operands, [dtype] * 3)
    return operands.apply(
        lambda a, count: move(a, np.minimum(count, 64).astype(dtype)),
        instruction.operands,
        [dtype, dtype, U32],
    )


def _join(low, high):
    return high.astype(U64) << 32 | low


def funnel_shift(instruction, operands):
    direction, mode, _ = instruction.modifiers

    def funnel(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_join(low, high) >> (32 - count if direction == "l" else count)).astype(U32)

    return operands.apply(funnel, instruction.operands, [U32] * 4)


def _ones(count, dtype):
    return ~(~dtype.type(0) << count.astype(dtype))


def extract_bits(instruction, operands):
    (kind,) = instruction.modifiers
    dtype = unsigned(DTYPES[kind])
    width = 8 * dtype.itemsize

    def extract(a, start, length):
        start, length = start & 255, length & 255
        mask = _ones(np.minimum(length, width - np.minimum(start, width)), dtype)
        field = (a >> start) & mask
        if kind[0] != "s":
            return field
        sign = (a >> np.minimum(start + length - 1, width - 1)) & 1
        return field | ~mask * sign * (length != 0)

    return operands.apply(extract, instruction.operands, [dtype, dtype, U32, U32])


def insert_bits(instruction, operands):
    (kind,) = instruction.modifiers
    dtype = DTYPES[kind]

    def insert(field, base, start, length):
        mask = _ones(length & 255, dtype) << (start & 255)
        return base & ~mask | (field << (start & 255)) & mask

    return operands.apply(insert, instruction.operands, [dtype, dtype, dtype, U32, U32])


def permute_bytes(instruction, operands):
    only(instruction.modifiers, "b32")

    def permute(low, high, selectors):
        pool, result = _join(low, high), np.uint32(0)
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (pool >> 8 * (selector & 7)).astype(U32) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return operands.apply(permute, instruction.operands, [U32] * 4)


def look_up_logic(instruction, operands):
    only(instruction.modifiers, "b32")
    table = int(instruction.operands[4], 0)
    rows = [row for row in range(8) if table >> row & 1]

    def logic(a, b, c):
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return reduce(operator.or_, terms, np.uint32(0))

    return operands.apply(logic, instruction.operands[:4], [U32] * 4)


def count_bits(instruction, operands):
    (kind,) = instruction.modifiers
    dtype = DTYPES[kind]

    def count(a):
        if instruction.opcode == "clz":
            for distance in (1, 2, 4, 8, 16, 32):
                a = a | a >> distance
            a = ~a
        return np.bitwise_count(a).astype(U32)

    return operands.apply(count, instruction.operands, [U32, dtype])


def _copied_type(instruction):
    """Copying integers does not depend on their sign either."""
    (kind,) = instruction.modifiers
    return DTYPES[kind.replace("s", "u")]


def select(instruction, operands):
    dtype = _copied_type(instruction)

    def choose(a, b, condition):
        if condition.ndim:
            return np.where(condition, a, b)
        return a if condition else b

    return operands.apply(choose, instruction.operands, [dtype, dtype, dtype, PRED])


def move(instruction, operands):
    dtype = _copied_type(instruction)
    targets, sources = map(elements, instruction.operands)
    if len(targets) == len(sources) == 1:
        return operands.apply(lambda a: a, targets + sources, [dtype, dtype])
    if len(targets) > 1 and len(sources) > 1:
        raise UnsupportedError("a move between vectors")
    part = np.dtype(f"u{dtype.itemsize // max(len(targets), len(sources))}")
    shifts = range(0, 8 * dtype.itemsize, 8 * part.itemsize)
    if len(sources) > 1:

        def pack(*parts):
            return reduce(operator.or_, (p.astype(dtype) << s for p, s in zip(parts, shifts, strict=True)))

        return operands.apply(pack, targets + sources, [dtype] + [part] * len(sources))
    read, write = operands.reader(sources[0], dtype), operands.scatter(targets, part)
    return lambda r, machine: write(r, [(read(r) >> s).astype(part) for s in shifts])


DECODERS = dict.fromkeys([*SIGNLESS, *SIGNED], simple) | {
    "mul": multiply,
    "mad": multiply,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "prmt": permute_bytes,
    "lop3": look_up_logic,
    "popc": count_bits,
    "clz": count_bits,
    "selp": select,
    "mov": move,
}
