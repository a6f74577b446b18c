"""Python's arithmetic operators on tensors and parameters."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The ops behind `x + y` and `x[..., a:b]`. Ops import tensors, so each enters itself here."""


class Operand(Generic[Result]):
    """`Result` is the type of a tensor, which is defined above this file."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the work to us

    def __add__(self, other: "Operand[Any] | float") -> Result:
        return self._operate("+", self, other)

    def __radd__(self, other: float) -> Result:
        return self._operate("+", other, self)

    def __sub__(self, other: "Operand[Any] | float") -> Result:
        return self._operate("-", self, other)

    def __rsub__(self, other: float) -> Result:
        return self._operate("-", other, self)

    def __mul__(self, other: "Operand[Any] | float") -> Result:
        return self._operate("*", self, other)

    def __rmul__(self, other: float) -> Result:
        return self._operate("*", other, self)

    def __truediv__(self, other: "Operand[Any] | float") -> Result:
        return self._operate("/", self, other)

    def __rtruediv__(self, other: float) -> Result:
        return self._operate("/", other, self)

    def __neg__(self) -> Result:
        return self * -1

    def _operate(self, symbol: str, left: object, right: object) -> Result:
        result: Result = OPERATORS["arithmetic"](symbol, left, right)
        return result
