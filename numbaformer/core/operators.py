"""Python's arithmetic operators on tensors and parameters."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numbaformer.core.tensor import Tensor

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The ops behind `x + y` and `x[..., a:b]`. Ops import tensors, so each enters itself here."""


def _operator(symbol: str, reflected: bool = False) -> Callable[["Operand", "Operand | float"], "Tensor"]:
    def apply(self: "Operand", other: "Operand | float") -> "Tensor":
        result: Tensor = OPERATORS["arithmetic"](symbol, *((other, self) if reflected else (self, other)))
        return result

    return apply


class Operand:
    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the work to us

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)

    def __neg__(self) -> "Tensor":
        return self * -1
