"""What makes a function an op: its run decides what a call does, and a rule says what it is in ONNX."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from numbaformer.core.module import Parameter
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., Any])

ONNX_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
FUSED_OPSET = 23  # from which attention, RoPE and RMSNorm are single operators


def op(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The run of its first argument decides what a call does."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not args or not isinstance(args[0], Tensor | Tokens):
            found = type(args[0]).__name__ if args else "nothing"
            raise InputError(f"{function.__name__} takes a run's tensor or tokens first, not {found}")
        result: Result = args[0].run.apply(function, args, kwargs)
        return result

    return call


def onnx_rule(for_op: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """The rule takes a graph and then the op's own arguments, which the op has already checked.

    It returns the result's value, `[batch, length, width]`. At a padded place that may be anything finite.
    An encoder's graph leaves the padding out, so there the batch is one row of all the tokens.
    """

    def register(rule: Rule) -> Rule:
        ONNX_RULES[inspect.unwrap(for_op)] = rule
        return rule

    return register


class Symbol(Protocol):
    """A tensor as a rule sees it."""

    @property
    def value(self) -> str:
        """Its name in the graph."""

    @property
    def width(self) -> int: ...


class Graph(Protocol):
    """The part of `export.Graph` that an op needs if it treats each token by itself."""

    opset: int
    reads_floats: bool

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str: ...

    def multiple(self, outputs: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]: ...

    def product(self, x: str, matrix: Parameter) -> str: ...

    def spread(self, pooled: str, like: Any) -> str: ...

    def finite_where_padded(self, value: str, like: Any) -> str: ...
