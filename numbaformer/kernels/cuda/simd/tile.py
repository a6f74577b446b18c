"""Register tiles: the few rows and columns of a larger array that one thread holds.

A `Tile` exists only while a kernel is being compiled. Its elements are LLVM values, and its operators
emit one instruction for each, broadcasting as NumPy does. So nothing is ever indexed at run time, and
the values stay in registers. Integers are 32 bits wide and wrap.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir

from numbaformer.kernels.maths import LOG2_E

FLOAT, INT, BOOL, HALF_WORD, ADDRESS = ir.FloatType(), *map(ir.IntType, (32, 1, 16, 64))
_CONSTRAINTS = {FLOAT: "f", INT: "r", HALF_WORD: "h", ADDRESS: "l"}
LOWEST = -3.4e38  # where a running maximum starts: finite, so that subtracting it cannot give NaN

emitting: ContextVar[Any] = ContextVar("emitting")  # the IRBuilder of the function being compiled
for_turing = ContextVar("for_turing", default=False)  # whose GPUs have no cp.async, bfloat16 or tf32


def builder() -> Any:
    return emitting.get()


def asm(
    text: str, results: Sequence[Any] = (), *operands: Any, tied: bool = False, pure: bool = False
) -> Any:
    """Inline PTX. `$0` onwards are the results, then the operands. If `tied`, the last operands are the
    results' values beforehand. Unless `pure`, it keeps its place among memory accesses and branches."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[value.type] for value in operands[: len(operands) - tied * len(results)]]
    constraints += map(str, range(tied * len(results)))
    kind = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
    signature = ir.FunctionType(kind, [value.type for value in operands])
    code = ir.InlineAsm(signature, text, ",".join(constraints + ([] if pure else ["~{memory}"])), not pure)
    call = builder().call(code, operands, attrs=("readnone", "nounwind") if pure else ("convergent",))
    return [builder().extract_value(call, i) for i in range(len(results))] if len(results) > 1 else [call]


def registers(first: int, count: int) -> str:
    """A vector of inline PTX's operands."""
    return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"


def _llvm(name: str, kind: Any, *operands: Any) -> Any:
    module = builder().module
    signature = ir.FunctionType(kind, [value.type for value in operands])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), operands)


def _operator(integer: str, real: str = "", reflected: bool = False) -> Callable[[Any, Any], "Tile"]:
    def emit(a: Any, b: Any) -> Any:
        return getattr(builder(), real if a.type == FLOAT else integer)(a, b)

    return lambda x, y: apply(emit, y, x) if reflected else apply(emit, x, y)


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    def emit(a: Any, b: Any) -> Any:
        return (builder().fcmp_ordered if a.type == FLOAT else builder().icmp_signed)(sign, a, b)

    return lambda x, y: apply(emit, x, y)


def _divide(a: Any, b: Any) -> Any:
    return asm("div.approx.ftz.f32 $0, $1, $2;", [FLOAT], a, b, pure=True)[
        0
    ]  # good to 2 units of the last place


class Tile:
    """A scalar, or rows by columns, of float32, int32 or bool."""

    def __init__(self, values: Any) -> None:
        self.values = np.array(values, object)
        self.shape: tuple[int, ...] = self.values.shape

    @property
    def kind(self) -> Any:
        return self.values.flat[0].type

    def item(self) -> Any:
        return self.values.item()

    def __getitem__(self, index: Any) -> "Tile":
        return Tile(self.values[index])

    @property
    def T(self) -> "Tile":
        return Tile(self.values.T)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __and__, __rand__ = _operator("and_"), _operator("and_", reflected=True)
    __or__, __xor__ = _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __lt__, __le__, __gt__, __ge__, __eq__ = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __truediv__(self, other: Any) -> "Tile":
        return apply(_divide, self, other)

    def __rtruediv__(self, other: Any) -> "Tile":
        return apply(_divide, other, self)

    def __abs__(self) -> "Tile":
        return apply(lambda x: _llvm("llvm.nvvm.fabs.f", FLOAT, x), self)

    def __bool__(self) -> bool:
        raise TypeError("a tile has no value until the kernel runs; branch in the kernel, or use `where`")


def as_tile(x: Any, kind: Any = INT) -> Tile:
    """A tile of this kind from a Python number, an array of them, or a tile of integers."""
    if not isinstance(x, Tile):
        constant = kind if kind != INT else lambda n: INT((n + 2**31) % 2**32 - 2**31)
        return Tile(
            np.frompyfunc(constant, 1, 1)(np.array(x, float if kind == FLOAT else int).astype(object))
        )
    if kind == FLOAT and x.kind == INT:
        return Tile(np.frompyfunc(lambda value: builder().sitofp(value, FLOAT), 1, 1)(x.values))
    return x


def _alike(*operands: Any) -> list[Tile]:
    kinds = [x.kind if isinstance(x, Tile) else FLOAT if isinstance(x, float) else None for x in operands]
    kind = FLOAT if FLOAT in kinds else next(filter(None, kinds), INT)
    return [as_tile(x, kind) for x in operands]


def apply(emit: Callable[..., Any], *operands: Any) -> Tile:
    """`emit` on each element. If any operand is a float, they all become floats."""
    return Tile(np.frompyfunc(emit, len(operands), 1)(*(x.values for x in _alike(*operands))))


def reinterpret(x: Tile, kind: Any) -> Tile:
    """The same bits, as float32 or int32."""
    return apply(lambda value: builder().bitcast(value, kind), x)


def where(condition: Tile, yes: Any, no: Any) -> Tile:
    return Tile(np.frompyfunc(builder().select, 3, 1)(condition.values, *(x.values for x in _alike(yes, no))))


def _special(instruction: str) -> Callable[[Tile], Tile]:
    return lambda x: apply(lambda value: asm(f"{instruction} $0, $1;", [FLOAT], value, pure=True)[0], x)


exp2, log2 = _special("ex2.approx.ftz.f32"), _special("lg2.approx.f32")
sqrt, rsqrt = _special("sqrt.approx.f32"), _special("rsqrt.approx.f32")


def exp(x: Tile) -> Tile:
    return exp2(x * LOG2_E)


def log(x: Tile) -> Tile:
    return log2(x) * (1 / LOG2_E)


def fma(x: Tile, y: Tile, z: Tile) -> Tile:
    return apply(lambda *values: _llvm("llvm.nvvm.fma.rn.f", FLOAT, *values), x, y, z)


def maximum(x: Any, y: Any) -> Tile:
    """NaN loses to any number."""
    x, y = _alike(x, y)
    if x.kind == INT:
        return where(x < y, y, x)
    return apply(lambda *values: _llvm("llvm.nvvm.fmax.f", FLOAT, *values), x, y)


def minimum(x: Any, y: Any) -> Tile:
    return where(x < y, x, y)


def full(value: Any, rows: int, columns: int) -> Tile:
    return Tile(np.broadcast_to(_alike(value)[0].values, (rows, columns)))


def zeros(rows: int, columns: int) -> Tile:
    return full(0.0, rows, columns)


def across(first: Any, count: int) -> Any:
    """A row of consecutive integers."""
    return as_tile(np.arange(count)[None]) + first


def down(first: Any, count: int, step: int = 1) -> Any:
    """A column of evenly spaced integers."""
    return as_tile(step * np.arange(count)[:, None]) + first


def scalar(x: Tile) -> Any:
    """The only element, as a number that a kernel can branch or loop on."""
    return Tile(x.item())


def fold(x: Tile, combine: Callable[[Tile, Tile], Tile]) -> Tile:
    """Each row's elements combined in pairs, down to one column."""
    count = x.shape[1]
    return x if count == 1 else combine(fold(x[:, : count // 2], combine), fold(x[:, count // 2 :], combine))


def row_sums(x: Tile) -> Tile:
    return fold(x, Tile.__add__)


def column_sums(x: Tile) -> Tile:
    return row_sums(x.T).T


def row_maxima(x: Tile) -> Tile:
    return fold(x, maximum)


def special_register(name: str) -> Tile:
    return Tile(_llvm(f"llvm.nvvm.read.ptx.sreg.{name}", INT))
