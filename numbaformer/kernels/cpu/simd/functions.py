"""How the functions that make up a kernel are compiled: inlined into their caller, or as subroutines.

Only kernels call them, and only by position. Each is compiled once for each combination of types.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numbaformer.kernels import maths
from numbaformer.kernels.cpu.simd.compiler import translated
from numbaformer.kernels.cpu.simd.primitive import Emitter, Value, define

Function = TypeVar("Function", bound=Callable[..., Any])


def define_call(name: Function, choose: Callable[..., Callable[..., Any]], inlined: bool) -> Function:
    """In a kernel, `name` calls the function that `choose` gives for the types of its arguments."""

    def callee(*types: Any) -> Any:
        return translated(choose(*types), types, inlined)

    def call(emitter: Emitter, *values: Value) -> Any:
        found, context = callee(*(value.type for value in values)), emitter.context
        context.add_linking_libs([found.library])
        return context.call_internal(emitter.builder, found.fndesc, found.signature, [v.code for v in values])

    define(name, lambda *types: callee(*types).signature.return_type, call)
    return name


def inline(function: Function) -> Function:
    """Part of a kernel, merged into its caller so that tiles stay in registers."""
    return define_call(function, lambda *_: function, inlined=True)


def subroutine(function: Function) -> Function:
    """Part of a kernel that takes no tiles, and so may stay a call."""
    return define_call(function, lambda *_: function, inlined=False)


for _function in maths.SHARED:
    inline(_function)
