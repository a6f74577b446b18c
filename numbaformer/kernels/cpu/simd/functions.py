"""How the functions that make up a kernel are compiled: inlined into their caller, or as subroutines."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import CPUDispatcher
from numba.extending import overload

from numbaformer.errors import DeviceError
from numbaformer.kernels import maths

Function = TypeVar("Function", bound=Callable[..., Any])

if numba.config.DISABLE_JIT:
    raise DeviceError("the CPU kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")

OPTIONS = {
    # Fusing a multiply with an add is the only liberty: the others lose NaN, or reorder exp2 and the sums.
    "fastmath": {"contract"},
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def inline(function: Function) -> Function:
    """Part of a kernel, merged into its caller so that tiles stay in registers."""
    return cast(Function, numba.njit(**OPTIONS, forceinline=True)(function))


class _Subroutine(CPUDispatcher):  # type: ignore[misc]
    """Compiled once, where Numba would compile a copy for each constant among the arguments."""

    def get_call_template(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def subroutine(function: Function) -> Function:
    """Part of a kernel that takes no tiles, and so may stay a call."""
    return cast(Function, _Subroutine(function, targetoptions={**OPTIONS, "nopython": True}))


def _share(function: Callable[..., Any]) -> None:
    options = {**OPTIONS, "forceinline": True}
    overload(function, jit_options=options, strict=False, target="cpu")(lambda *_: function)


for _function in maths.SHARED:
    _share(_function)
