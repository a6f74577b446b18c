"""Users' own ops, written in NumPy or Numba."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Gradient, Tensor
from numbaformer.errors import InputError
from numbaformer.forks import free_in_child
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import check_beside

_ONE_AT_A_TIME = threading.RLock()  # batches may run on several threads, and users' functions may keep state
free_in_child(_ONE_AT_A_TIME)


@dataclass(frozen=True)
class CustomOp:
    """Call it with a tensor, then any further tensors, parameters and plain values."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    onnx: Callable[..., Any] | None
    per_token: bool = False

    def __call__(self, x: Tensor, *operands: Any) -> Tensor:
        return custom(x, self, *operands)


def custom_op(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    onnx: Callable[..., Any] | None = None,
    name: str | None = None,
    per_token: bool = False,
) -> CustomOp:
    """An op that maps each token's features to new ones. On a GPU its arrays travel to the host and back.

    `forward(*operands)` returns a `[tokens, width]` array; tensors and parameters reach it as float32
    arrays. `backward(dout, *operands)` returns a gradient for each tensor and parameter, in order.
    `onnx(graph, *operands)` emits the op for export.

    While a model writes, `forward` gets one sequence at a time, with all its tokens so far. `per_token`
    promises that a row's result needs no other row, so that it gets only the new ones.
    """
    return CustomOp(name or getattr(forward, "__name__", "custom op"), forward, backward, onnx, per_token)


@op
def custom(x: Tensor, definition: CustomOp, *others: Any) -> Tensor:
    run, backend, operands = x.run, x.run.backend, (x, *others)
    arrays: list[Any] = []
    sinks: list[tuple[Gradient | Parameter, tuple[int, ...]]] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            check_beside(x, operand, f"each tensor of {definition.name}")
            sinks.append((operand.gradient, operand.data.shape))
        elif isinstance(operand, Parameter):
            run.check(operand, f"a parameter of {definition.name}", operand.shape)
            sinks.append((operand, operand.shape))
        arrays.append(operand.numpy() if isinstance(operand, Tensor | Parameter) else operand)
    parameters = [operand for operand in operands if isinstance(operand, Parameter)]
    tensors = [i for i, operand in enumerate(operands) if isinstance(operand, Tensor)]

    def forward(rows: Sequence[Any]) -> NDArray[np.float32]:
        """With these in place of the tensors' arrays."""
        given = dict(zip(tensors, rows, strict=True))
        with _ONE_AT_A_TIME:
            out = np.asarray(definition.forward(*(given.get(i, x) for i, x in enumerate(arrays))), np.float32)
        if out.ndim != 2 or len(out) != len(rows[0]) or not out.shape[1]:
            raise InputError(f"{definition.name} returned shape {out.shape}, not [{len(rows[0])}, width]")
        return out

    inputs = [arrays[i] for i in tensors]
    if definition.per_token:
        out = forward(inputs)
    else:
        out = run.on_sequences(forward, inputs, x.layout, definition.name)

    def backward(dy: Buffer) -> None:
        result = definition.backward(backend.download(dy), *arrays)
        parts = [np.asarray(p, np.float32) for p in (result if isinstance(result, Sequence) else [result])]
        found, wanted = [part.shape for part in parts], [shape for _, shape in sinks]
        if found != wanted:
            raise InputError(f"the backward of {definition.name} returned shapes {found}, not {wanted}")
        for (sink, _), part in zip(sinks, parts, strict=True):
            if isinstance(sink, Gradient):
                sink.add(backend, backend.upload(part))
            elif sink.grad is not None:
                backend.write(sink.grad, sink.gradient() + part)

    return run.record(Tensor(run, x.layout, backend.upload(out)), backward, *parameters)
