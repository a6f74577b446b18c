"""Builds an ONNX graph a node at a time."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from numbaformer.core.module import Parameter
from numbaformer.errors import Error
from numbaformer.export.weights import Stored, Weights

Operand: TypeAlias = str | Parameter | Stored | ArrayLike
Shape: TypeAlias = Sequence[int | str]
Branch: TypeAlias = Callable[[], list[str]]


class ExportError(Error, RuntimeError):
    """A model cannot be exported, or its graph does not give the model's results."""


class Graph:
    """A value in the graph is its name. A custom op's rule needs only `node`."""

    def __init__(self, opset: int, weights: Weights) -> None:
        self.opset, self._weights = opset, weights
        self._stored: dict[str, Stored] = {}  # the weights that its nodes read, by name
        self.metadata: dict[str, object] = {}
        self.reads_floats = False  # whether its input is rows of floats, which may have any size
        self._numbers = count()
        self._prologue: list[onnx.NodeProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[Hashable, onnx.TensorProto] = {}
        self._shared: dict[Hashable, str] = {}

    def node(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a standard ONNX operator with one output, and return that output.

        An input is a value, a parameter, or numbers: floats become float32 and integers int64.
        """
        return self.multiple(1, kind, *inputs, **attributes)[0]

    def multiple(self, outputs: int, kind: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """`node`, for an operator with several outputs."""
        names = [self._fresh(kind) for _ in range(outputs)]
        values = [self.value(operand) for operand in inputs]
        self._nodes.append(helper.make_node(kind, values, names, **attributes))
        return names

    def value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Parameter):
            operand = self._weights.exact(operand)
        if isinstance(operand, Stored):
            return self._stored.setdefault(operand.name, operand).name
        array = np.asarray(operand)
        if array.dtype != np.uint8:
            array = array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self._fresh("constant"))
        return str(self._constants[key].name)

    def product(self, x: str, matrix: Parameter) -> str:
        """x · matrixᵀ, in the export's precision."""
        return self._weights.product(self, x, matrix)

    def rows(self, table: Parameter, ids: str) -> str:
        """An embedding table's rows for `[batch, length]` ids, in the export's precision."""
        return self._weights.rows(self, table, ids)

    def finite_where_padded(self, value: str, like: Any) -> str:
        """Attention gives padding a weight of 0, which would not undo infinity or NaN there."""
        is_token = self.cast(self.node("Unsqueeze", like.padding.new_mask, [2]), np.bool_)
        return self.node("Where", is_token, value, 0.0)

    def spread(self, pooled: str, like: Any) -> str:
        """Each sequence's one row, for each of its tokens in `like`."""
        shape = self.node("Concat", self.node("Shape", like.padding.dense.new_mask), [1], axis=0)
        return str(like.padding.pack(self.node("Expand", pooled, shape)))

    @cached_property
    def unfolded_one(self) -> str:
        """1.0, from an input. A runtime folds constants first, which can spoil a pattern that it fuses."""
        with self.first():
            return self.cast(self.node("Greater", self.node("Size", self._inputs[0].name), -1), np.float32)

    def cast(self, value: Operand, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def shared(self, key: Hashable, build: Callable[[], str]) -> str:
        """A value that every layer needs, built on first use."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    @contextmanager
    def first(self) -> Iterator[None]:
        """Nodes made inside the block go before all the others, outside any loop or branch."""
        later, self._nodes = self._nodes, self._prologue
        yield
        self._nodes = later

    def alias(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))

    def choose(self, condition: str, yes: Branch, no: Branch, dtype: DTypeLike = np.float32) -> list[str]:
        """Values from one of two branches. Only the chosen branch is computed."""

        def branch(build: Branch) -> onnx.GraphProto:
            outer, self._nodes = self._nodes, []
            outputs = [_described(name, dtype, None) for name in build()]
            inner, self._nodes = self._nodes, outer
            return helper.make_graph(inner, self._fresh("branch"), [], outputs)

        first, second = branch(yes), branch(no)
        return self.multiple(len(first.output), "If", condition, then_branch=first, else_branch=second)

    @contextmanager
    def loop(self, state: "State") -> Iterator["Loop"]:
        """Nodes made inside the block run once, and again for as long as the loop's `goes_on` is true."""
        loop = Loop(self, self._nodes)
        self._nodes = []
        for key, first in state.items():
            loop.carry(key, first)
        yield loop
        inputs = [
            _described(self._fresh("turn"), np.int64, []),
            _described(self._fresh("going"), np.bool_, []),
        ]
        outputs = [_described(self.node("Identity", loop.goes_on), np.bool_, [])]
        for key, (_, dtype, rank) in loop.state.items():
            inputs.append(_described(loop.now[key], dtype, [None] * rank))
            outputs.append(_described(self.node("Identity", loop.next[key]), dtype, [None] * rank))
        body = helper.make_graph(_without_copies(self._nodes), self._fresh("body"), inputs, outputs)
        self._nodes = loop.outer
        firsts = [carried.first for carried in loop.state.values()]
        lasts = self.multiple(len(firsts), "Loop", "", True, *firsts, body=body)
        loop.results = dict(zip(loop.state, lasts, strict=True))

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._inputs.append(_described(name, dtype, shape))
        return name

    def option(self, name: str, default: int) -> str:
        """An int64 scalar input, of ONNX's optional type, so that a caller may leave it out."""
        kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.INT64, []))
        self._inputs.append(helper.make_value_info(name, kind))
        [value] = self.choose(
            self.node("OptionalHasElement", name),
            lambda: [self.node("OptionalGetElement", name)],
            lambda: [self.node("Identity", default)],
            np.int64,
        )
        return value

    def output(
        self, name: str, value: str, shape: Shape, first: bool = False, dtype: DTypeLike = np.float32
    ) -> None:
        self.alias(name, value)
        self._outputs.insert(0 if first else len(self._outputs), _described(name, dtype, shape))

    def finish(self, name: str) -> tuple[onnx.ModelProto, list[Stored]]:
        """The model, without the nodes that no output needs; and the weights that `storage.py` is to add."""
        used = {output.name for output in self._outputs}
        nodes = _without_copies(_needed(self._prologue + self._nodes, used))
        constants = [each for each in self._constants.values() if each.name in used]
        graph = helper.make_graph(nodes, name, self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="numbaformer"
        )
        helper.set_model_props(model, {key: str(value) for key, value in self.metadata.items()})
        return model, [weight for weight in self._stored.values() if weight.name in used]

    def _fresh(self, stem: str) -> str:
        return f"{stem}/{next(self._numbers)}"


class Carried(NamedTuple):
    """A value that a loop hands from one turn to the next."""

    first: Operand
    dtype: DTypeLike
    rank: int


State: TypeAlias = Mapping[str, Carried]


@dataclass
class Loop:
    """A loop's body, as it is built. Its values go by the keys of its state."""

    graph: Graph
    outer: list[onnx.NodeProto]
    goes_on: str = ""  # the condition for another turn
    state: dict[str, Carried] = field(default_factory=dict)
    now: dict[str, str] = field(default_factory=dict)  # as this turn finds them
    next: dict[str, str] = field(default_factory=dict)  # as it leaves them
    results: dict[str, str] = field(default_factory=dict)  # after the last turn

    def carry(self, key: str, first: Carried) -> str:
        self.state[key], self.now[key] = first, self.graph._fresh(key)
        return self.now[key]

    @contextmanager
    def before(self) -> Iterator[None]:
        """Nodes made inside the block run once, before the loop."""
        inner, self.graph._nodes = self.graph._nodes, self.outer
        yield
        self.graph._nodes = inner


def _needed(nodes: Sequence[onnx.NodeProto], used: set[str]) -> list[onnx.NodeProto]:
    """The nodes that lead to the `used` values, which all that they read then joins."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            kept.append(node)
            used.update(node.input)
            for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                used.update(output.name for output in inner.output)
                body = _needed(inner.node, used)
                inner.CopyFrom(helper.make_graph(body, inner.name, inner.input, inner.output))
    return kept[::-1]


def _without_copies(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """An output that is only another name for a value takes its place, or a runtime would copy it."""
    computed = {name for node in nodes if node.op_type != "Identity" for name in node.output}
    names = {node.input[0]: node.output[0] for node in nodes if node.op_type == "Identity"}
    names = {old: new for old, new in names.items() if old in computed}

    def rename(node: onnx.NodeProto) -> None:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            for inner in attribute.g.node:
                rename(inner)

    kept = [
        node for node in nodes if node.op_type != "Identity" or names.get(node.input[0]) != node.output[0]
    ]
    for node in kept:
        rename(node)
    return kept


def _described(name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
