"""Parameters, and the modules that hold them."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core import portable
from numbaformer.core.operators import Operand
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import LOSSLESS, Backend, Buffer, Weight

UNFILLED = np.random.default_rng(0)  # stands for the seed of a model whose weights are about to be loaded
Source: TypeAlias = Callable[[], NDArray[Any]]  # reads a weight's values, in any type of float


class WeightPacker(Protocol):
    """What loading needs of a back end."""

    device: str

    def pack(self, weight: Weight, values: NDArray[Any]) -> str | None: ...


class Parameter(Operand[Any]):
    """A float32 array that training updates. To tie two weights, assign the same parameter twice."""

    changes: ClassVar[int] = 0  # counts writes to all parameters; one outdates any captured graph
    is_matrix = False  # whether a GEMM reads it, so that a model which is only run may store it packed
    is_table = False  # whether it has a row for each token of the vocabulary

    def __init__(self, values: ArrayLike, trainable: bool = True) -> None:
        self.data: Buffer = np.array(values, np.float32, order="C")
        self.shape: tuple[int, ...] = self.data.shape
        self.size: int = self.data.size
        self.grad: Buffer | None = None
        self.device, self.trainable, self.version = "cpu", trainable, 0
        self.storage, self.packed = "float32", dict[str, tuple[int, Any]]()
        self._source: Source | None = None  # of the exact values, if packing rounded them

    @classmethod
    def zeros(cls, *shape: int) -> Self:
        """It takes no memory until it is filled."""
        parameter = cls(())
        parameter.data, parameter.shape, parameter.size = np.zeros(shape, np.float32), shape, math.prod(shape)
        return parameter

    @classmethod
    def over(cls, device: str, data: Buffer) -> Self:
        """A frozen parameter whose values are this float32 buffer."""
        parameter = cls((), trainable=False)
        parameter.device, parameter.data = device, data
        parameter.shape, parameter.size = data.shape, math.prod(data.shape)
        return parameter

    @classmethod
    def drawn(cls, shape: tuple[int, ...], rng: np.random.Generator, draw: Callable[[], ArrayLike]) -> Self:
        return cls.zeros(*shape) if rng is UNFILLED else cls(draw())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle suits any processor. A weight that exists only packed stays as small as it is."""
        state = {**vars(self), "packed": {}}
        if self.data is None:
            state["portable"] = portable.of(self, self.device)
        elif self.device != "cpu":
            state["data"] = self.numpy()
        if self.grad is not None and self.device != "cpu":
            state["grad"] = self.gradient()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.data is None:
            self.grad = None
            self.storage = portable.restore(self, self.device, vars(self).pop("portable"))
            return
        self.device, self.data = "cpu", np.require(self.data, requirements=["C", "A", "W"])
        if (device := state["device"]) != "cpu":
            self.move(device, self.allocate(device), None if self.grad is None else self.allocate(device))

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """A weight that exists only packed is never changed in place, so its copy shares that memory."""
        twin = copies[id(self)] = object.__new__(type(self))
        if self.data is None:
            vars(twin).update(vars(self), packed=dict(self.packed), grad=None)
        else:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), copies))
        return twin

    def numpy(self) -> NDArray[np.float32]:
        """A copy of the values."""
        backend, source = get_backend(self.device), self._source
        if self.data is not None:
            return backend.download(self.data)
        return backend.unpack(self) if source is None else np.array(source(), np.float32, order="C")

    @property
    def source(self) -> Source:
        """Reads the exact values again."""
        return self._source or self.numpy

    def load(self, source: Source, backend: WeightPacker | None = None) -> None:
        """Take the values from `source`. For a back end that only runs it, keep only the packed form."""
        values, self.packed = source(), {}
        self.mark_changed()
        if backend and values.shape == self.shape and self.size and (storage := backend.pack(self, values)):
            self.device, self.data, self.storage = backend.device, None, storage
            self._source = None if storage in LOSSLESS else source
        else:
            self.assign(values)

    def adopt(self, backend: Backend, panels: NDArray[np.int32], scales: NDArray[np.float32]) -> bool:
        """Take a quantised form as the values, if it fits."""
        self.mark_changed()
        if storage := backend.adopt(self, panels, scales):
            self.data, self.storage, self._source = None, storage, None
        return storage is not None

    def take(self, other: "Parameter") -> None:
        """Have the values of one that is about to be dropped, with no copy if that can be helped."""
        if (self.device, self.shape) != ("cpu", other.shape):
            return self.assign(other.numpy())
        self.device, self.data = other.device, other.data
        self.storage, self._source = other.storage, other._source
        self.mark_changed()
        self.packed = {}
        if other.data is None:
            self.packed = {other.storage: (self.version, other.packed[other.storage][1])}

    def unpack(self) -> None:
        """Have float32 values again, as training needs them."""
        if self.data is None:
            self.move(self.device, self.allocate(self.device), None)

    def gradient(self) -> NDArray[np.float32]:
        """A copy of the gradient gathered since the last update."""
        if self.grad is None:
            return np.zeros(self.shape, np.float32)
        return get_backend(self.device).download(self.grad)

    def assign(self, values: ArrayLike) -> None:
        array = np.asarray(values)
        if array.shape != self.shape:
            raise InputError(
                f"values of shape {array.shape} cannot replace a parameter of shape {self.shape}"
            )
        data = self.allocate(self.device) if self.data is None else self.data
        get_backend(self.device).write(data, array)
        self.packed = self.packed if self.data is not None else {}
        self.data, self.storage, self._source = data, "float32", None
        self.mark_changed()

    def mark_changed(self) -> None:
        self.version += 1
        Parameter.changes += 1

    def zero_gradient(self) -> None:
        if self.grad is not None:
            get_backend(self.device).write(self.grad, np.zeros(self.shape, np.float32))

    def allocate(self, device: str) -> Buffer:
        backend = get_backend(device)
        return backend.view(backend.zeros(self.size), 0, self.shape)

    def move(self, device: str, data: Buffer, grad: Buffer | None) -> None:
        """Carry the values, and any gradient, into other memory. `grad` holds zeros."""
        backend = get_backend(device)
        backend.write(data, self.numpy())
        if grad is not None and self.grad is not None:
            backend.write(grad, self.gradient())
        self.device, self.data, self.grad = device, data, grad
        self.storage, self.packed, self._source = "float32", {}, None
        self.mark_changed()


class Constant(Parameter):
    """A table that follows from the configuration, so it is neither trained nor saved."""

    def __init__(self, values: ArrayLike) -> None:
        super().__init__(values, trainable=False)


class Module:
    """Parameters and a forward-only `__call__` made of ops. Parameters are found among the attributes."""

    is_inline = False  # whether its parameters are named as if its parent held them

    def parameters(self) -> dict[str, Parameter]:
        """Each distinct parameter, under the first dotted name that reaches it."""
        return {name: found for name, found in self._tables().items() if not isinstance(found, Constant)}

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """A copy of every parameter's values."""
        return {name: parameter.numpy() for name, parameter in self.parameters().items()}

    def load_weights(self, weights: Mapping[str, NDArray[Any]], prefix: str = "") -> None:
        """Replace every parameter's values, or none of them if a name or a shape is wrong.

        Only the `weights` whose names begin with `prefix` count.
        """
        self.check_weights(weights, prefix)
        for name, parameter in self.parameters().items():
            parameter.assign(weights[prefix + name])

    def check_weights(self, weights: Mapping[str, NDArray[Any]], prefix: str = "") -> None:
        parameters = self.parameters()
        given = {name.removeprefix(prefix) for name in weights if name.startswith(prefix)}
        if unmatched := parameters.keys() ^ given:
            name = min(unmatched)
            raise InputError(f"weight {name} is {'missing' if name in parameters else 'not in the model'}")
        # A file tells a tensor's shape without reading it.
        shape_of = getattr(weights, "shape_of", lambda name: weights[name].shape)
        for name, parameter in parameters.items():
            if (shape := shape_of(prefix + name)) != parameter.shape:
                raise InputError(f"weight {name} has shape {shape}, not {parameter.shape}")

    @property
    def device(self) -> str:
        return next((parameter.device for _, parameter in _walk(self, "", set())), "cpu")

    def to(self, device: str) -> Self:
        """Move the parameters to `cpu` or `cuda`."""
        get_backend(device)
        for parameter in self._tables().values():
            if parameter.device != device:
                grad = None if parameter.grad is None else parameter.allocate(device)
                parameter.move(device, parameter.allocate(device), grad)
        return self

    def replica(self) -> Self:
        """A copy of the modules that shares their parameters, for another thread."""
        replica: Self = _replicate(self, {})
        return replica

    def _tables(self) -> dict[str, Parameter]:
        return dict(_walk(self, "", set()))


def _walk(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, Parameter]]:
    if not isinstance(value, Parameter | Module | dict | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Parameter):
        yield name, value
        return
    fields = vars(value) if isinstance(value, Module) else value
    for key, child in fields.items() if isinstance(fields, dict) else enumerate(fields):
        if isinstance(child, Module) and child.is_inline:
            yield from _walk(child, name, seen)
        else:
            yield from _walk(child, f"{name}.{key}" if name else str(key), seen)


def _replicate(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, Module) and id(value) not in copies:
        copies[id(value)] = twin = copy.copy(value)
        vars(twin).update(_replicate(vars(value), copies))
    if type(value) in (list, tuple):
        return type(value)(_replicate(part, copies) for part in value)
    if type(value) is dict:
        return {key: _replicate(part, copies) for key, part in value.items()}
    return copies.get(id(value), value)
