"""Teach Numba a function by giving its result type and its LLVM instructions.

A typing template and a lowering cost almost nothing to compile, where an `@overload` for each
operator would run Numba's whole pipeline once for every combination of types.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin

from numbaformer.kernels.cpu.simd.target import NEON, TUNING

INT32, INT64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


class Value(NamedTuple):
    type: Any  # Numba's
    code: Any  # LLVM's


class Emitter(NamedTuple):
    """Where a primitive's instructions go, and the type that they must produce."""

    context: Any
    builder: Any
    result: Any

    def cast(self, value: Value, to: Any) -> Any:
        return self.context.cast(self.builder, value.code, value.type, to)

    def integer(self, value: Value | None) -> Any:
        return INT64(0) if value is None else self.cast(value, types.int64)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def in_vector_register(self, vector: Any, ordered: bool) -> Any:
        """Empty assembly, which LLVM cannot see through. If `ordered`, it moves no other such across it."""
        signature = ir.FunctionType(vector.type, [vector.type])
        constraints = "=w,0" if TUNING is NEON else "=v,0"
        return self.builder.asm(signature, "", constraints, [vector], ordered)

    def splat(self, scalar: Any, count: int) -> Any:
        first = self.builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, INT32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(INT32, count)(None))

    def shuffle(self, left: Any, right: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(INT32, len(lanes))(lanes))

    def split(self, vector: Any, lanes: int) -> list[Any]:
        """A long vector's registers."""
        starts = range(0, vector.type.count, lanes)
        return [self.shuffle(vector, vector, list(range(start, start + lanes))) for start in starts]

    def join(self, vectors: list[Any]) -> Any:
        while len(vectors) > 1:
            lanes = list(range(2 * vectors[0].type.count))
            vectors = [self.shuffle(vectors[i], vectors[i + 1], lanes) for i in range(0, len(vectors), 2)]
        return vectors[0]

    def merge(self, *arrivals: tuple[Any, Any]) -> Any:
        """Of some (value, basic block) pairs, the value whose block led here."""
        merged = self.builder.phi(arrivals[0][0].type)
        for arrival in arrivals:
            merged.add_incoming(*arrival)
        return merged

    def pack(self, parts: list[Any]) -> Any:
        return cgutils.pack_array(self.builder, parts)


def define(
    function: Any, result: Callable[..., Any], emit: Callable[..., Any], *patterns: tuple[Any, ...]
) -> None:
    """Give `function` a meaning on the CPU for the argument types to which `result` gives a type."""

    def generic(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        returned = None if keywords else result(*arguments)
        return None if returned is None else returned(*arguments)

    def lower(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        # A tile is already as much unrolling as the registers hold; more only lengthens short loops.
        builder.function.attributes.add("optsize")
        code = emit(Emitter(context, builder, signature.return_type), *map(Value, signature.args, arguments))
        return context.get_dummy_value() if code is None else code

    members = {"key": function, "generic": generic, "metadata": {"target": "cpu"}}
    template = infer(type(f"Template_{function.__name__}", (AbstractTemplate,), members))
    infer_global(function, types.Function(template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Kernels call the decorated function without its first argument, and only by position."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, result, emit)
        return emit

    return decorate


def nothing(*_: Any) -> Any:
    return types.void
