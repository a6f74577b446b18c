"""Parameters, and the modules that hold them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer.core.operators import Operand
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import Buffer


class Parameter(Operand):
    """A float32 array that training updates. To tie two weights, assign the same parameter twice."""

    changes: ClassVar[int] = 0  # to any parameter. A captured graph is good only until the next

    def __init__(self, values: ArrayLike, trainable: bool = True) -> None:
        self.data: Buffer = np.array(values, np.float32, order="C")
        self.shape: tuple[int, ...] = self.data.shape
        self.size: int = self.data.size
        self.grad: Buffer | None = None
        self.device = "cpu"
        self.trainable = trainable
        self.version = 0
        self.forms: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own values, and none of the packed weights that suit this processor."""
        data, grad = (self.data, self.grad) if self.device == "cpu" else (self.numpy(), self.gradient())
        return {**vars(self), "data": data, "grad": None if self.grad is None else grad, "forms": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device="cpu", data=np.require(state["data"], requirements=["C", "A", "W"]))
        if (device := state["device"]) != "cpu":
            self.move(device, self.allocate(device), None if self.grad is None else self.allocate(device))

    def numpy(self) -> NDArray[np.float32]:
        """A copy of the values."""
        return get_backend(self.device).download(self.data)

    def gradient(self) -> NDArray[np.float32]:
        """A copy of the gradient gathered since the last update."""
        if self.grad is None:
            return np.zeros(self.shape, np.float32)
        return get_backend(self.device).download(self.grad)

    def assign(self, values: ArrayLike) -> None:
        array = np.asarray(values, np.float32)
        if array.shape != self.shape:
            raise InputError(
                f"values of shape {array.shape} cannot replace a parameter of shape {self.shape}"
            )
        get_backend(self.device).write(self.data, array)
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
        self.device, self.data, self.grad, self.forms = device, data, grad, {}
        self.mark_changed()


class Constant(Parameter):
    """A table that follows from the configuration, so it is neither trained nor saved."""

    def __init__(self, values: ArrayLike) -> None:
        super().__init__(values, trainable=False)


class Module:
    """Parameters and a forward-only `__call__` made of ops. Parameters are found among the attributes."""

    def parameters(self) -> dict[str, Parameter]:
        """Each distinct parameter, under the first dotted name that reaches it."""
        return {name: found for name, found in self._tables().items() if not isinstance(found, Constant)}

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """A copy of every parameter's values."""
        return {name: parameter.numpy() for name, parameter in self.parameters().items()}

    def load_weights(self, weights: Mapping[str, NDArray[Any]]) -> None:
        """Replace every parameter's values, or none of them if a name or a shape is wrong."""
        parameters = self.parameters()
        for name in sorted(parameters.keys() ^ weights.keys()):
            raise InputError(f"weight {name} is {'missing' if name in parameters else 'not in the model'}")
        for name, parameter in parameters.items():
            if weights[name].shape != parameter.shape:
                raise InputError(f"weight {name} has shape {weights[name].shape}, not {parameter.shape}")
        for name, parameter in parameters.items():
            parameter.assign(weights[name])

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
