"""What ops take and give, and what they may ask of the run that each of those values carries."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.activity import announce
from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Integers, Layout, stage_indices
from numbaformer.core.module import Parameter
from numbaformer.core.operators import OPERATORS, Operand
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend, training_projections
from numbaformer.kernels.projections import Projections
from numbaformer.kernels.protocol import UNLIMITED, Backend, Buffer, Dropout, Epilogue

HostOp = Callable[[list[Any]], NDArray[np.float32]]


class Gradient:
    """Where a tensor's gradient gathers. The tape holds this and not the tensor, whose values can go.

    A buffer is never changed once it is here, so several gradients may share one.
    """

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: Buffer | None = None

    def add(self, backend: Backend, part: Buffer) -> None:
        if self.value is None:
            self.value = part
        else:
            total = backend.empty(part.shape)
            backend.elementwise(part, total, Epilogue(residual=self.value))
            self.value = total


class Tensor(Operand["Tensor"]):
    """`[tokens, width]` activations: the rows of all the batch's sequences, end to end."""

    __slots__ = ("data", "gradient", "layout", "run")

    def __init__(self, run: "OpContext", layout: Layout, data: Buffer) -> None:
        self.run, self.layout, self.data = run, layout, data
        self.gradient = Gradient()

    def __getitem__(self, index: object) -> "Tensor":
        """`x[..., a:b]` takes features."""
        features: Tensor = OPERATORS["index"](self, index)
        return features

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.tokens, self.width

    @property
    def width(self) -> int:
        return int(self.data.shape[-1])

    def numpy(self) -> NDArray[np.float32]:
        """A copy of the values, `[tokens, width]`."""
        return self.run.read(self.data)

    def sequences(self) -> list[NDArray[np.float32]]:
        """A copy of the values, `[length, width]` for each sequence."""
        values, layout = self.numpy(), self.layout
        return [values[start : start + n] for start, n in zip(layout.starts, layout.lengths, strict=True)]

    def grad(self) -> NDArray[np.float32]:
        """After the backward pass, the gradient of a tensor that `Run.tensor` made."""
        value = self.gradient.value
        return np.zeros(self.data.shape, np.float32) if value is None else self.run.read(value)


class Tokens:
    """An integer for each row of a layout: token ids, or the targets of a loss."""

    def __init__(self, run: "OpContext", layout: Layout, ids: Integers, ordered: bool = False) -> None:
        self.run, self.layout, self.ids = run, layout, ids
        self.indices = stage_indices(run.backend, ids, ordered)
        self.segments: Integers | None = None  # 1 in the second text of a pair
        self.limit = UNLIMITED  # the shortest table that the ids have been checked against
        self._segment_ids: dict[int, Tokens] = {}

    def segment_ids(self, count: int) -> "Tokens":
        """Each token's row in a table of `count` segments. A table of one row serves both texts of a pair."""
        count = min(count, 2)
        if count not in self._segment_ids:
            rows = np.zeros_like(self.ids) if self.segments is None or count == 1 else self.segments
            self._segment_ids[count] = Tokens(self.run, self.layout, rows, self.run.training)
        return self._segment_ids[count]

    def check_below(self, limit: int, what: str, among: str) -> None:
        self.limit = min(self.limit, limit)
        if len(self.ids) and (self.ids.min() < 0 or self.ids.max() >= limit):
            row = int(np.argmax((self.ids < 0) | (self.ids >= limit)))
            place = f"sequence {self.layout.sequence_of(row)}, position {self.layout.host_positions[row]}"
            raise InputError(f"{what} {self.ids[row]} ({place}) is outside {among}: 0 to {limit - 1}")


Inputs: TypeAlias = Tokens | Tensor
"""What a model reads: token ids, or rows of floats."""


class OpContext:
    """All that an op may ask of its run. These methods launch kernels and keep nothing."""

    training = False
    candidates: Candidates | None = None  # to which the loss of the next token is limited
    shares_prefix = False  # whether a language model's loss may lay its batch out as a `SharedPrefix`
    _op = ""  # that is being applied
    _all_frozen = True  # so far, nothing that wants a gradient has entered the run

    def __init__(self, device: str = "cpu", precision: str = "float32", *, for_encoder: bool = False) -> None:
        if self.training:
            self.projections = training_projections(device, precision)
        else:
            backend = get_backend(device, precision)
            self.projections = Projections(backend.for_encoders if for_encoder else backend)
        self.backend = self.projections.backend

    def layout(self, lengths: Integers) -> Layout:
        return Layout(self.backend, lengths)

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Carry out an op. An exporter emits graph nodes here instead."""
        outer, self._op = self._op, function.__name__
        announce(self._op, "forward")
        try:
            return function(*args, **kwargs)
        finally:
            self._op = outer
            if outer:
                announce(outer, "forward", resumes=True)

    def adopt(self, x: Tensor) -> Tensor:
        """A tensor of this run with x's values. No gradient goes back to another run."""
        return x if x.run is self else Tensor(self, x.layout, x.data)

    def read(self, data: Buffer) -> NDArray[np.float32]:
        return self.backend.download(data)

    def on_sequences(
        self, forward: HostOp, inputs: list[Any], layout: Layout, name: str
    ) -> NDArray[np.float32]:
        """Carry out a custom op, which may mix tokens, on `[tokens, width]` arrays."""
        return forward(inputs)

    def check(self, parameter: Parameter | None, name: str, shape: tuple[int, ...]) -> None:
        """Make sure that a kernel may use a parameter as an array of this shape."""
        if parameter is None:
            return
        if parameter.shape != shape or not parameter.size:
            raise InputError(f"{name} has shape {parameter.shape}, but its input calls for {shape}")
        if parameter.device != self.backend.device:
            device = self.backend.device
            raise InputError(
                f"{name} is on {parameter.device}, the run on {device}: call model.to({device!r})"
            )

    def watch(self, *parameters: Parameter | None) -> None:
        """In training, give those that are trainable somewhere to gather their gradients."""
        if not self.training:
            return
        for parameter in filter(None, parameters):
            if not parameter.trainable:
                parameter.grad = None
            else:
                self._all_frozen = False
                parameter.unpack()
                if parameter.grad is None:
                    parameter.grad = parameter.allocate(parameter.device)

    def dropout(self, rate: float, layout: Layout) -> Dropout | None:
        return None

    def record(
        self, out: Tensor, backward: Callable[[Buffer], None], *parameters: Parameter | None
    ) -> Tensor:
        """Note the function that passes `out`'s gradient on to the op's inputs and to its `parameters`."""
        return out
