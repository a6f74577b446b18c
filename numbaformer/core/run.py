"""Runs: one pass of a batch through a model. `Run` infers; `Training` also keeps a tape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.activity import announce
from numbaformer.core.candidates import Candidates
from numbaformer.core.layout import Integers, Layout, Sequences, holds_rows, pack, pack_rows, pack_segments
from numbaformer.core.module import Parameter
from numbaformer.core.tensor import Gradient, Inputs, OpContext, Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels import maths
from numbaformer.kernels.protocol import Buffer, Dropout


class Run(OpContext):
    """Inference. A run makes the inputs of a model, and every tensor that follows from them carries it."""

    def inputs(self, sequences: Sequences, name: str = "sequences") -> Inputs:
        """A batch of sequences of ids, or of `[length, features]` floats. It gets no gradient."""
        if not holds_rows(sequences):
            return self.tokens(sequences, name)
        rows, lengths = pack_rows(sequences, name)
        return Tensor(self, self.layout(lengths), self.backend.upload(rows))

    def tokens(self, sequences: Sequences, name: str = "sequences") -> Tokens:
        """A batch of sequences of token ids, of any lengths. Errors call it `name`."""
        tokens = self.packed_tokens(*pack(sequences, name))
        tokens.segments = pack_segments(sequences)
        return tokens

    def packed_tokens(self, ids: Integers, lengths: Integers) -> Tokens:
        return Tokens(self, self.layout(lengths), ids, ordered=self.training)

    def tensor(self, sequences: Sequence[ArrayLike]) -> Tensor:
        """A batch of `[length, width]` arrays, which gets a gradient in training."""
        arrays = [np.asarray(sequence, np.float32) for sequence in sequences]
        if any(a.ndim != 2 or not a.shape[1] for a in arrays) or len({a.shape[1] for a in arrays}) != 1:
            raise InputError(f"expected [length, width] arrays of one width, not {[a.shape for a in arrays]}")
        self._all_frozen = False
        layout = self.layout(np.array([len(array) for array in arrays]))
        return Tensor(self, layout, self.backend.upload(np.concatenate(arrays)))


class _Recorded(NamedTuple):
    """An op on the tape."""

    name: str
    gradient: Gradient  # of its result
    backward: Callable[[Buffer], None]


def trainable_precision(precision: str) -> str:
    if precision == "int4":
        raise InputError("int4 is for inference: train in float32 or int8, and then predict in int4")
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
        self._tape: list[_Recorded] = []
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
            self._tape.append(_Recorded(self._op, out.gradient, backward))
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
            op = self._tape.pop()
            value, op.gradient.value = op.gradient.value, None
            if value is None:
                unreached.append(op)
            else:
                announce(op.name, "backward")
                op.backward(value)
                self._unwound.append(op.gradient)
        self._tape = unreached[::-1]
        if any(gradient.value is not None for gradient in self._unwound):
            raise InputError(
                "an earlier backward pass has used up layers that this one reaches, so the gradients are "
                "incomplete: add the losses, and go backward once"
            )
