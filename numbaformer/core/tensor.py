"""What ops take and give. Each value carries its run, which decides what an op does."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.layout import Integers, Layout, stage_indices
from numbaformer.core.operators import OPERATORS, Operand
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import UNLIMITED, Backend, Buffer, Epilogue

if TYPE_CHECKING:
    from numbaformer.core.run import Run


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


class Tensor(Operand):
    """`[tokens, width]` activations: the rows of all the batch's sequences, end to end."""

    __slots__ = ("data", "gradient", "layout", "run")

    def __init__(self, run: "Run", layout: Layout, data: Buffer) -> None:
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

    def __init__(self, run: "Run", layout: Layout, ids: Integers, ordered: bool = False) -> None:
        self.run, self.layout, self.ids = run, layout, ids
        self.indices = stage_indices(run.backend, ids, ordered)
        self.segments: Integers | None = None  # 1 in the second text of a pair
        self.limit = UNLIMITED  # the shortest table that the ids have been checked against

    def check_below(self, limit: int, what: str, among: str) -> None:
        self.limit = min(self.limit, limit)
        if len(self.ids) and (self.ids.min() < 0 or self.ids.max() >= limit):
            row = int(np.argmax((self.ids < 0) | (self.ids >= limit)))
            place = f"sequence {self.layout.sequence_of(row)}, position {self.layout.host_positions[row]}"
            raise InputError(f"{what} {self.ids[row]} ({place}) is outside {among}: 0 to {limit - 1}")
