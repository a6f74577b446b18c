"""Builds an ONNX graph a node at a time, and saves it with each weight once."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from numbaformer.core.module import Parameter
from numbaformer.errors import Error

Operand: TypeAlias = str | Parameter | ArrayLike
Shape: TypeAlias = Sequence[int | str]

INLINE_LIMIT = 2**31 - 2**26  # bytes of weights; a protobuf ends at 2 GiB, and the nodes need room too
_PAGE = 2**16  # Windows maps files at multiples of this


class ExportError(Error, RuntimeError):
    """A model cannot be exported, or its graph does not give the model's results."""


class Graph:
    """A value in the graph is its name. A custom op's rule needs only `node`."""

    def __init__(self, opset: int, parameters: Mapping[str, Parameter]) -> None:
        self.opset = opset
        self._parameter_names = {parameter: name for name, parameter in parameters.items()}
        self._numbers = count()
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[Hashable, onnx.TensorProto] = {}
        self._weights: dict[Parameter, str] = {}
        self._transposed: dict[Parameter, str] = {}
        self._parts: dict[Hashable, Parameter] = {}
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
        self._nodes.append(helper.make_node(kind, values, names, names[0], **attributes))
        return names

    def value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Parameter):
            return self._weights.setdefault(operand, self._name(operand))
        array = np.asarray(operand)
        array = array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self._fresh("constant"))
        return str(self._constants[key].name)

    def transposed(self, matrix: Parameter) -> str:
        """An `[out, in]` weight as the `[in, out]` that MatMul takes."""
        return self._transposed.setdefault(matrix, f"{self._name(matrix)}.transposed")

    def finite_where_padded(self, value: str, like: Any) -> str:
        """Attention gives padding a weight of 0, which would not undo infinity or NaN there."""
        is_token = self.cast(self.node("Unsqueeze", like.padding.new_mask, [2]), np.bool_)
        return self.node("Where", is_token, value, 0.0)

    def part(self, parameter: Parameter, rows: slice, name: str) -> Parameter:
        """Some rows of a parameter, as a parameter of their own."""
        whole = self._name(parameter).removeprefix("model.")
        if (key := (parameter, rows.start, rows.stop)) not in self._parts:
            self._parts[key] = Parameter(parameter.numpy()[rows])
            self._parameter_names[self._parts[key]] = self._fresh(f"{whole}.{name}")
        return self._parts[key]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def shared(self, key: Hashable, build: Callable[[], str]) -> str:
        """A value that every layer needs, built on first use."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    @contextmanager
    def first(self) -> Iterator[None]:
        """Nodes made inside the block go before all the others."""
        later, self._nodes = self._nodes, []
        yield
        self._nodes += later

    def alias(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))

    def choose(self, condition: str, yes: Callable[[], list[str]], no: Callable[[], list[str]]) -> list[str]:
        """Float values from one of two branches. Only the chosen branch is computed."""

        def branch(build: Callable[[], list[str]]) -> onnx.GraphProto:
            outer, self._nodes = self._nodes, []
            outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in build()]
            inner, self._nodes = self._nodes, outer
            return helper.make_graph(inner, self._fresh("branch"), [], outputs)

        first, second = branch(yes), branch(no)
        return self.multiple(len(first.output), "If", condition, then_branch=first, else_branch=second)

    @contextmanager
    def loop(self, iterations: str) -> Iterator["Loop"]:
        """Nodes made inside the block run at most `iterations` times."""
        loop = Loop(self, self._fresh("turn"), self._nodes)
        self._nodes = []
        yield loop
        inputs = [_described(loop.turn, np.int64, []), _described(self._fresh("going"), np.bool_, [])]
        outputs = [_described(self.node("Identity", loop.go_on), np.bool_, [])]
        for name, carried in loop.carried.items():
            shape = [None] * carried.rank
            inputs.append(_described(name, carried.dtype, shape))
            outputs.append(_described(self.node("Identity", loop.passed[name]), carried.dtype, shape))
        body = helper.make_graph(self._nodes, self._fresh("body"), inputs, outputs)
        self._nodes = loop.outer
        firsts = [carried.first for carried in loop.carried.values()]
        lasts = self.multiple(len(firsts), "Loop", iterations, True, *firsts, body=body)
        loop.results = dict(zip(loop.carried, lasts, strict=True))

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._inputs.append(_described(name, dtype, shape))
        return name

    def option(self, name: str, default: int) -> str:
        """An int64 input that a caller may leave out."""
        self._constants[name] = numpy_helper.from_array(np.array(default, np.int64), name)
        return self.input(name, np.int64, ())

    def output(
        self, name: str, value: str, shape: Shape, first: bool = False, dtype: DTypeLike = np.float32
    ) -> None:
        self.alias(name, value)
        self._outputs.insert(0 if first else len(self._outputs), _described(name, dtype, shape))

    def save(self, path: Path, metadata: Mapping[str, object]) -> None:
        """Weights too large for one protobuf go beside it, in `<name>_data`."""
        used = {output.name for output in self._outputs}
        kept = _needed(self._nodes, used)
        weights = {parameter: name for parameter, name in self._weights.items() if name in used}
        transposed = {matrix: name for matrix, name in self._transposed.items() if name in used}
        # A tied matrix is stored as it is, and the runtime transposes it once when it loads the graph.
        tied = [matrix for matrix in transposed if matrix in weights]
        nodes = [helper.make_node("Transpose", [weights[m]], [transposed[m]]) for m in tied]
        stored = {**transposed, **weights}
        used |= {each.name for each in self._inputs}
        constants = [each for each in self._constants.values() if each.name in used]
        graph = helper.make_graph(nodes + kept, path.stem, self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="numbaformer"
        )
        helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        external = 4 * sum(parameter.size for parameter in stored) > INLINE_LIMIT
        for parameter, name in stored.items():
            values = parameter.numpy() if parameter in weights else parameter.numpy().T
            if external:
                model.graph.initializer.append(_append(path.with_name(f"{path.name}_data"), name, values))
            else:
                model.graph.initializer.append(numpy_helper.from_array(values, name))
        path.write_bytes(model.SerializeToString())
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            raise ExportError(f"{path.name} is not valid ONNX: {str(error).splitlines()[0]}") from None

    def _fresh(self, stem: str) -> str:
        return f"{stem}/{next(self._numbers)}"

    def _name(self, parameter: Parameter) -> str:
        """The prefix keeps a parameter's name apart from those of the graph's inputs and outputs."""
        if parameter not in self._parameter_names:
            self._parameter_names[parameter] = self._fresh("table")
        return f"model.{self._parameter_names[parameter]}"


class _Carried(NamedTuple):
    first: Operand
    dtype: DTypeLike
    rank: int


@dataclass
class Loop:
    """A loop's body, as it is built. Afterwards `results` has the last value of all that it carried."""

    graph: Graph
    turn: str
    outer: list[onnx.NodeProto]
    go_on: str = ""  # the condition for another turn
    carried: dict[str, _Carried] = field(default_factory=dict)
    passed: dict[str, str] = field(default_factory=dict)  # what each is in the next turn
    results: dict[str, str] = field(default_factory=dict)

    def carry(self, first: Operand, dtype: DTypeLike, rank: int) -> str:
        name = self.graph._fresh("carried")
        self.carried[name] = _Carried(first, dtype, rank)
        return name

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


def _described(name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _append(path: Path, name: str, values: NDArray[np.float32]) -> onnx.TensorProto:
    """Add an array to a file of external data, and return the tensor that points at it."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        place = {"location": path.name, "offset": file.tell(), "length": values.nbytes}
        file.write(np.ascontiguousarray(values, "<f4").data)
    tensor = onnx.TensorProto(name=name, dims=values.shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
