"""Floating-point arithmetic, comparisons and conversions.

`.approx` and `.full` forms are computed to full precision, so a GPU may differ by an ulp or two.
"""

import operator

import numpy as np

from .errors import UnsupportedError
from .integers import SIGNLESS
from .operands import F32, F64, PRED, U16, U32, only
from .parse import DTYPES

TINY = np.finfo(F32).tiny
DIRECTED = ("rz", "rm", "rp")
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
RELATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}
FLOAT_RELATIONS = RELATIONS | {  # those that end in u also hold for NaN
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _flush(value):
    return value * (abs(value) >= TINY) if value.dtype == F32 else value


def _round(exact, dtype, mode):
    nearest = exact.astype(dtype)
    if mode == "rz":
        overshot, toward = abs(nearest) > abs(exact), 0
    elif mode == "rm":
        overshot, toward = nearest > exact, -np.inf
    elif mode == "rp":
        overshot, toward = nearest < exact, np.inf
    else:
        return nearest
    return np.where(overshot, np.nextafter(nearest, dtype.type(toward)), nearest)


def _then(first, second):
    return lambda *values: second(first(*values))


def _with_flags(function, flags):
    """Add .ftz, which flushes subnormal inputs and results, and .sat, which clamps to [0, 1]."""
    if "sat" in flags:
        function = _then(function, lambda value: np.fmin(np.fmax(value, 0), 1))
    if "ftz" in flags:
        return lambda *values: _flush(function(*map(_flush, values)))
    return function


def _fused_32(a, b, c):
    return (a.astype(F64) * b + c).astype(F32)


def arithmetic(instruction, operands):
    *flags, kind = instruction.modifiers
    only(flags, "rn", *DIRECTED, "approx", "full", "ftz", "sat", "NaN")
    opcode, dtype = instruction.opcode.replace("mad", "fma"), DTYPES[kind]
    function = plain = FUNCTIONS[opcode]
    mode = next((flag for flag in flags if flag in DIRECTED), "rn")
    if "NaN" in flags:
        function = {"min": np.minimum, "max": np.maximum}[opcode]
    elif (opcode, mode, dtype) == ("fma", "rn", F32):
        function = _fused_32
    elif opcode == "fma" or mode != "rn":

        def function(*values):
            return _round(plain(*(value.astype(np.longdouble) for value in values)), dtype, mode)

    dtypes = [dtype] * len(instruction.operands)
    return operands.apply(_with_flags(function, flags), instruction.operands, dtypes)


def compare(instruction, operands):
    relation, *flags, kind = instruction.modifiers
    only(flags, "ftz", "and", "or", "xor")
    dtype = DTYPES[kind]
    if kind[0] == "s" and relation in ("eq", "ne"):
        dtype = DTYPES["u" + kind[1:]]
    holds = _with_flags((FLOAT_RELATIONS if dtype.kind == "f" else RELATIONS)[relation], flags)
    combine = next((SIGNLESS[flag] for flag in flags if flag in SIGNLESS), None)
    targets = instruction.operands[0].split("|")
    if not combine and len(targets) == 1:
        return operands.apply(holds, instruction.operands, [PRED, dtype, dtype])
    a, b, *other = map(operands.reader, instruction.operands[1:], [dtype, dtype, PRED])
    write = operands.scatter(targets, PRED)

    def step(r, machine):
        result = holds(a(r), b(r))
        write(r, [combine(value, other[0](r)) if combine else value for value in (result, ~result)])

    return step


def _to_bfloat(value):
    """The nearest bfloat16, ties to even, in the low half of a word."""
    bits = value.view(U32)
    return np.where(value != value, np.uint32(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _to_tf32(value):
    """Ten bits of fraction, ties away from zero."""
    return np.where(value != value, np.uint32(0x7FFFE000), (value.view(U32) + 0x1000) & 0xFFFFE000)


def _to_integer(whole, dtype):
    """Saturate; NaN gives 0."""
    limits = np.iinfo(dtype)
    inside = np.where(whole != whole, 0, np.maximum(whole.astype(F64), limits.min)).astype(dtype)
    return np.where(whole >= float(limits.max + 1), dtype.type(limits.max), inside)


NARROW_FLOATS = {
    "rn.bf16.f32": (lambda a: _to_bfloat(a).astype(U16), [U16, F32]),
    "rn.bf16x2.f32": (lambda high, low: _to_bfloat(high) << 16 | _to_bfloat(low), [U32, F32, F32]),
    "f32.bf16": (lambda a: a.astype(U32) << 16, [U32, U16]),
    "rn.f16.f32": (lambda a: a.astype(np.float16).view(U16), [U16, F32]),
    "rna.tf32.f32": (_to_tf32, [U32, F32]),
}


def convert(instruction, operands):
    if narrow := NARROW_FLOATS.get(".".join(instruction.modifiers)):
        return operands.apply(narrow[0], instruction.operands, narrow[1])
    *flags, target, source = instruction.modifiers
    only(flags, "rn", *DIRECTED, *TO_WHOLE, "ftz", "sat")
    target, source = DTYPES[target], DTYPES[source]
    mode = next((flag for flag in flags if flag[0] == "r"), "rn")
    if "sat" in flags and "f" not in (source.kind, target.kind):
        raise UnsupportedError("saturation between integers")

    def function(a):
        if mode in TO_WHOLE:
            whole = TO_WHOLE[mode](a)
            return whole.astype(target) if target.kind == "f" else _to_integer(whole, target)
        return a.astype(target) if mode == "rn" else _round(a.astype(np.longdouble), target, mode)

    flags = [flag for flag in flags if flag != "sat" or target.kind == "f"]
    return operands.apply(_with_flags(function, flags), instruction.operands, [target, source])


ARITHMETIC = {*FUNCTIONS, "mad"}
DECODERS = {"setp": compare, "cvt": convert}
