"""The weights of an export, in float32. All its graphs share them, and each is read only when it is saved."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from numbaformer.core.module import Parameter


class Stored(NamedTuple):
    """An array that the export's files hold once, however many nodes read it."""

    name: str
    read: Callable[[], NDArray[Any]]


class Nodes(Protocol):
    """The part of `Graph` that weights need."""

    opset: int

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str: ...

    def cast(self, value: Any, dtype: Any) -> str: ...

    @property
    def unfolded_one(self) -> str: ...


class Weights:
    """How a matrix multiplies, and how a table gives its rows. `quantise.py` has the other ways."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._names = {parameter: name for name, parameter in parameters.items()}

    def name(self, parameter: Parameter) -> str:
        """The prefix keeps it apart from the names of a graph's inputs and outputs."""
        return "model." + self._names.setdefault(parameter, f"table/{len(self._names)}")

    def exact(self, parameter: Parameter) -> Stored:
        return Stored(self.name(parameter), parameter.numpy)

    def product(self, graph: Nodes, x: str, matrix: Parameter) -> str:
        """x · matrixᵀ."""
        return graph.node("MatMul", x, self._transposed(matrix))

    def rows(self, graph: Nodes, table: Parameter, ids: str) -> str:
        """`[batch, length, width]`. A table that is a matrix too lies as MatMul takes it: transposed."""
        if not table.is_matrix:
            return graph.node("Gather", self.exact(table), ids)
        columns = graph.node("Gather", self._transposed(table), ids, axis=1)
        return graph.node("Transpose", columns, perm=[1, 2, 0])

    def _transposed(self, matrix: Parameter) -> Stored:
        return Stored(f"{self.name(matrix)}.transposed", lambda: matrix.numpy().T)
