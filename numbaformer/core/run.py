"""Runs: one pass of a batch through a model. `Run` infers; `Training` also keeps a tape.

`Run` makes the tensors that carry it, so it is defined beside them, in `tensor.py`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.activity import announce
from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Integers, Layout
from numbaformer.core.module import Parameter
from numbaformer.core.tensor import Gradient, HostOp, Run, Tensor
from numbaformer.errors import InputError
from numbaformer.kernels import QUANTISED, maths
from numbaformer.kernels.protocol import Buffer, Dropout

__all__ = ["HostOp", "Run", "Training", "trainable_precision"]


def trainable_precision(precision: str) -> str:
    if precision in QUANTISED:
        raise InputError(
            f"{precision} is for inference: train in float32 or bfloat16, and then predict in {precision}"
        )
    return precision


class Training(Run):
    """Dropout is on, and each op leaves its backward pass on a tape.

    Dropout depends on `seed`, `step`, and a sequence's row in the whole update's batch, of which this
    run's sequences start at `first_row`.
    """

    training = True

    def __init__(
        self,
        device: str = "cpu",
        precision: str = "float32",
        *,
        seed: int = 0,
        step: int = 0,
        first_row: int = 0,
        candidates: Candidates | None = None,
    ) -> None:
        super().__init__(device, trainable_precision(precision))
        self._key = maths.mix(maths.mix(np.array([seed & 0xFFFFFFFF], np.uint32)) + np.uint32(step))
        self._first_row, self.candidates = first_row, candidates
        self._dropouts = 0
        self._tape: list[tuple[str, Gradient, Callable[[Buffer], None]]] = []
        self._unwound: list[Gradient] = []  # of the ops that have let go of their buffers

    def layout(self, lengths: Integers) -> Layout:
        rows = np.arange(self._first_row, self._first_row + len(lengths), dtype=np.uint32)
        return Layout(self.backend, lengths, row_keys=maths.mix(maths.mix(rows) + self._key))

    def adopt(self, x: Tensor) -> Tensor:
        return x if x.run is self else Tensor(self, self.layout(x.layout.lengths), x.data)

    def dropout(self, rate: float, layout: Layout) -> Dropout | None:
        if not 0 <= rate < 1:
            raise InputError(f"a dropout rate must be at least 0 and below 1, not {rate}")
        if rate == 0:
            return None
        self._dropouts += 1
        site = self._dropouts * 0x632BE5AB & 0x7FFFFFFF  # far from every other site
        return Dropout(layout.dropout_keys, site, round(rate * 65536), 1 / (1 - rate))

    def record(
        self, out: Tensor, backward: Callable[[Buffer], None], *parameters: Parameter | None
    ) -> Tensor:
        self.watch(*parameters)
        if not self._all_frozen:  # frozen lower layers need no backward pass
            self._tape.append((self._op, out.gradient, backward))
        return out

    def backward(self, result: Tensor, gradient: ArrayLike | None = None) -> None:
        """Add to each parameter's gradient, given that of `result`. By default the loss is its sum."""
        values = np.ones(result.data.shape) if gradient is None else np.asarray(gradient, np.float32)
        if values.shape != result.data.shape:
            raise InputError(f"the gradient has shape {values.shape}, but the result {result.data.shape}")
        if result.run is not self:
            raise InputError("the result comes from another run")
        result.gradient.add(self.backend, self.backend.upload(values))
        self.unwind()

    def unwind(self) -> None:
        """Play the tape backwards, letting go of each op's buffers as soon as it is done."""
        unreached = []
        while self._tape:
            name, gradient, backward = self._tape.pop()
            value, gradient.value = gradient.value, None
            if value is None:
                unreached.append((name, gradient, backward))
            else:
                announce(name, "backward")
                backward(value)
                self._unwound.append(gradient)
        self._tape = unreached[::-1]
        if any(gradient.value is not None for gradient in self._unwound):
            raise InputError(
                "an earlier backward pass has used up layers that this one reaches, so the gradients are "
                "incomplete: add the losses, and go backward once"
            )
