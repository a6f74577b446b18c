"""The bridge to `numba.cuda`, and the only module that imports it.

Numba compiles a kernel's loops and branches. Any function of this package that the kernel calls is
either marked `@branching`, and inlined by Numba, or is straight-line code over tiles. That kind is
simply run: once on a scratch builder to learn its result's type, and once to emit its instructions.
"""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import distributions
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks for it, and NumPy 2.5 has dropped it
    vars(np)["row_stack"] = np.vstack

from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    register_model,
    typeof_impl,
)
from numba.cuda.models import StructModel
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, infer_global, signature

from numbaformer.kernels import maths
from numbaformer.kernels.cuda.simd import tile
from numbaformer.kernels.cuda.simd.tile import ADDRESS, BOOL, FLOAT, INT, Tile

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {FLOAT: types.float32, INT: types.int32, BOOL: types.boolean, ADDRESS: types.uint64}
_OPERATORS = "add sub mul truediv floordiv mod and_ or_ lshift rshift lt le gt ge eq iadd isub imul"


class _Record(types.Type):  # type: ignore[misc]
    """A tile or a dataclass: its run-time scalars are the members, and all else is part of the type."""

    def __init__(self, holder: type, members: tuple[tuple[str, Any], ...], fixed: Any) -> None:
        self.holder, self.members, self.fixed = holder, members, fixed
        super().__init__(f"{holder.__name__}_{members[:1]}_{fixed}")


@register_model(_Record)
class _RecordModel(StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, record: _Record) -> None:
        super().__init__(manager, record, record.members)


def type_of(value: Any) -> Any:
    if value is None:
        return types.none
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(part) for part in value], type(value))
    if isinstance(value, Tile):
        scalar = _SCALARS[value.kind]
        members = tuple((f"e{i}", scalar) for i in range(value.values.size))
        return _Record(Tile, members, value.shape) if value.shape else scalar
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    members = tuple((name, type_of(part)) for name, part in fields.items() if isinstance(part, Tile))
    return _Record(type(value), members, tuple(f for f in fields.items() if not isinstance(f[1], Tile)))


class Fixed:
    """The base of frozen dataclasses whose values a kernel closes over, and knows as it is compiled."""


typeof_impl.register(Fixed)(lambda value, _: type_of(value))
lower_constant(_Record)(lambda context, builder, kind, value: context.get_constant_null(kind))


def _unwrap(kind: Any, value: Any) -> Any:
    """The Python object that stands for one of Numba's values."""
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        parts = list(map(_unwrap, kind, cgutils.unpack_tuple(tile.builder(), value, len(kind))))
        return kind.instance_class(*parts) if isinstance(kind, types.BaseNamedTuple) else tuple(parts)
    if isinstance(kind, _Record):
        parts = cgutils.unpack_tuple(tile.builder(), value, len(kind.members))
        if kind.holder is Tile:
            return Tile(np.array(parts, object).reshape(kind.fixed))
        members = {name: Tile(part) for (name, _), part in zip(kind.members, parts, strict=True)}
        return kind.holder(**members, **dict(kind.fixed))
    # Numba widens scalar arithmetic to 64 bits; tiles take it back to 32.
    if isinstance(kind, types.Float):
        return Tile(tile.builder().fptrunc(value, FLOAT))
    return Tile(tile.builder().trunc(value, INT) if isinstance(kind, types.Integer) else value)


def _wrap(context: Any, kind: Any, value: Any) -> Any:
    if value is None:
        return context.get_dummy_value()
    if isinstance(value, tuple):
        parts = [_wrap(context, *pair) for pair in zip(kind, value, strict=True)]
        return context.make_tuple(tile.builder(), kind, parts)
    if not isinstance(kind, _Record):
        return value.item()
    parts = (
        list(value.values.flat)
        if kind.holder is Tile
        else [getattr(value, n).item() for n, _ in kind.members]
    )
    return cgutils.make_anonymous_struct(tile.builder(), parts)


def _run(
    builder: Any, function: Callable[..., Any], kinds: Any, values: Any, finish: Callable[[Any], Any]
) -> Any:
    token = tile.emitting.set(builder)
    try:
        return finish(function(*map(_unwrap, kinds, values)))
    finally:
        tile.emitting.reset(token)


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    from numba.cuda.descriptor import cuda_target

    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    blanks = [cuda_target.target_context.get_value_type(kind)(ir.Undefined) for kind in kinds]
    return _run(ir.IRBuilder(scratch.append_basic_block()), function, kinds, blanks, type_of)


def _teach(key: Any, function: Callable[..., Any], patterns: list[tuple[Any, ...]], needs_tile: bool) -> None:
    """Have calls of `key` in kernels run `function`."""

    def generic(_: Any, kinds: tuple[Any, ...], keywords: Any) -> Any:
        if keywords or (needs_tile and not any(isinstance(kind, _Record) for kind in kinds)):
            return None
        return signature(_result_type(function, tuple(kinds)), *kinds)

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return _run(builder, function, call.args, values, lambda x: _wrap(context, call.return_type, x))

    members = {"key": staticmethod(key), "generic": generic, "prefer_literal": not needs_tile}
    infer_global(key, types.Function(type("TileFunction", (AbstractTemplate,), members)))
    for pattern in patterns:
        lower_builtin(key, *pattern)(emit)


for _name in _OPERATORS.split():
    _key = getattr(operator, _name)
    _teach(_key, _key, [(_Record, _Record), (_Record, types.Any), (types.Any, _Record)], needs_tile=True)

_attribute = cache(operator.attrgetter)


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = _Record

    def generic_resolve(self, record: _Record, name: str) -> Any:
        return _result_type(_attribute(name), (record,))


@lower_getattr_generic(_Record)  # type: ignore[untyped-decorator]
def _get_attribute(context: Any, builder: Any, record: _Record, value: Any, name: str) -> Any:
    kind = _result_type(_attribute(name), (record,))
    return _run(builder, _attribute(name), [record], [value], lambda x: _wrap(context, kind, x))


def branching(function: Function) -> Function:
    """Mark a kernel's helper that has loops or branches on run-time values."""
    return cast(Function, cuda.jit(function, device=True, inline="always"))


_TILE_MATHS = {**vars(maths), "exp2": tile.exp2, "where": tile.where}
_TILE_MATHS.update({f.__name__: FunctionType(f.__code__, _TILE_MATHS) for f in maths.SHARED})


def for_tiles(function: Function) -> Function:
    """One of `maths.SHARED`, with the tiles' `exp2` and `where` in place of NumPy's."""
    return cast(Function, _TILE_MATHS[function.__name__])


def _callees(function: Any) -> Iterator[FunctionType]:
    for name in function.__code__.co_names:
        found = function.__globals__.get(name)
        if hasattr(found, "py_func"):
            yield from _callees(found.py_func)
        elif isinstance(found, FunctionType):
            yield found


@cache
def _teach_function(function: FunctionType) -> None:
    _teach(function, function, [(types.VarArg(types.Any),)], needs_tile=False)


def compile_ptx(
    kernel: Callable[..., None], examples: list[Any], target: Any, bounds: tuple[int, int]
) -> str:
    """PTX for arguments like `examples`, and for `bounds`: threads a block, and blocks a multiprocessor."""
    for function in _callees(kernel):
        _teach_function(function)
    token = tile.for_turing.set(target < (8, 0))
    try:
        ptx, _ = cuda.compile_ptx(kernel, tuple(map(type_of, examples)), cc=target, launch_bounds=bounds)
    finally:
        tile.for_turing.reset(token)
    # The compiler names its own version, which an older driver refuses. The kernels need only CUDA 12.0's.
    return re.sub(r"\.version \S+", ".version 8.0", ptx, count=1)


def nvvm_version() -> str:
    from numba.cuda.cudadrv.nvvm import NVVM

    packages = [f"{each.name} {each.version}" for each in distributions(name="nvidia-nvvm")]
    return f"{NVVM().get_version()} {NVVM().get_ir_version()} {packages}"
