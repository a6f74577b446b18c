"""Losses, which add up and scale as numbers do, and from which the backward pass starts."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from numbaformer.core.run import Training
from numbaformer.core.tensor import OpContext
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend, Buffer


class Scalar:
    """A sum of scaled buffers. It stays on the device until `float` asks for it."""

    def __init__(self, backend: Backend, parts: list[tuple[Buffer, float]]) -> None:
        self.backend, self.parts = backend, parts

    def __float__(self) -> float:
        return float(
            sum(self.backend.download(rows).sum(dtype=np.float64) * scale for rows, scale in self.parts)
        )


class Term(Scalar):
    """What one op adds to a loss. `run` is None if it can no longer give a gradient.

    `backward(factor)` adds the gradient of `factor` times this term to the op's inputs.
    """

    def __init__(
        self, run: OpContext, parts: list[tuple[Buffer, float]], backward: Callable[[float], None] | None
    ) -> None:
        super().__init__(run.backend, parts)
        self.run = run if isinstance(run, Training) else None
        self._backward = backward if self.run else None

    def start_backward(self, factor: float) -> None:
        assert self._backward
        self._backward(factor)
        self._backward = None  # which lets go of its buffers, since a loss may be kept for long


class Loss:
    """A weighted sum of terms, plus a number."""

    __array_ufunc__ = None

    def __init__(self, terms: dict[Term, float], constant: float = 0.0) -> None:
        self._terms, self._constant = terms, constant

    def __float__(self) -> float:
        return self._constant + sum(factor * float(term) for term, factor in self._terms.items())

    def __format__(self, specification: str) -> str:
        return format(float(self), specification)

    def __repr__(self) -> str:
        return f"Loss({float(self):.6g})"

    def __add__(self, other: "Loss | float") -> "Loss":
        other = other if isinstance(other, Loss) else Loss({}, _number(other, "plus a loss or"))
        terms = {
            term: self._terms.get(term, 0) + other._terms.get(term, 0) for term in self._terms | other._terms
        }
        return Loss(terms, self._constant + other._constant)

    def __mul__(self, factor: float) -> "Loss":
        factor = _number(factor, "times")
        return Loss({term: own * factor for term, own in self._terms.items()}, self._constant * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Loss":
        return self * -1

    def __sub__(self, other: "Loss | float") -> "Loss":
        return self + -other

    def __rsub__(self, other: float) -> "Loss":
        return -self + other

    def __truediv__(self, divisor: float) -> "Loss":
        return self * (1 / _number(divisor, "divided by"))

    def backward(self) -> None:
        """Add to each parameter's gradient. Only a loss from a `Training` run can, and only once."""
        runs = [term.run for term in self._terms]
        if not runs or None in runs:
            raise InputError("this loss has no gradient: compute it in a Training run, and go backward once")
        for term, factor in self._terms.items():
            term.start_backward(factor)
            term.run = None
        for run in dict.fromkeys(filter(None, runs)):
            run.unwind()


def _number(value: object, how: str) -> float:
    if not isinstance(value, Real):
        raise InputError(
            f"a loss {how} a number is a loss, but not a {type(value).__name__}: reduce a tensor with "
            "ops.mean"
        )
    return float(value)
