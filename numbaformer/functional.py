"""The kernels on NumPy arrays.

Each function returns its result, and the function that maps the result's gradient to the inputs'
gradients. That one may be called any number of times. Arrays may have any strides and be read-only;
results are new float32 arrays. Weights are `[out, in]`.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numbaformer import ops
from numbaformer.core.layout import stage_spans
from numbaformer.core.module import Parameter
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import Attention, Buffer, Columns
from numbaformer.ops.attention import attend, mask_rule

__all__ = ["attention", "feed_forward", "layer_norm"]

Array: TypeAlias = NDArray[np.float32]
Differentiated: TypeAlias = tuple[Array, Callable[[ArrayLike], tuple[Array, ...]]]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    *,
    device: str = "cpu",
    precision: str = "float32",
) -> Differentiated:
    """softmax(scale · q · kᵀ + bias) · v. The backward gives (dq, dk, dv).

    `q`, `k` and `v` are `[batch, heads, length, head_size]`; `k` and `v` may have fewer heads and another
    length. `mask` is True where a query may attend, and `bias` may hold -inf; both broadcast to
    `[batch, heads, queries, keys]`. The last query lines up with the last key: with `causal` a query sees
    no later key, and with `window` only keys fewer than that many places away. A query that sees no key
    gives zeros. Hide all of a query's keys with `mask` or -inf: float32 loses the scores beside a bias
    such as -1e9. `scale` defaults to 1 / sqrt(head_size).
    """
    queries, keys, values = _real(q, "q"), _real(k, "k"), _real(v, "v")
    _check_heads(queries.shape, keys.shape, values.shape)
    batch, heads, query_count, head_size = queries.shape
    if window is not None and (isinstance(window, bool) or not isinstance(window, Integral)):
        raise InputError(f"window must be a whole number, not {window!r}")
    behind, ahead = mask_rule(bool(causal), None if window is None else int(window))
    factor = head_size**-0.5 if scale is None else _finite(scale, "scale")
    merged = _merge(mask, bias, (batch, heads, query_count, keys.shape[2]))
    backend = get_backend(device, precision)

    def pack(array: Array) -> Columns:
        width = array.shape[1] * head_size
        return Columns(backend.upload(array.swapaxes(1, 2).reshape(batch * array.shape[2], width)), 0, width)

    def unpack(buffer: Buffer, shape: tuple[int, ...]) -> Array:
        by_token = backend.download(buffer).reshape(batch, shape[2], shape[1], head_size)
        return np.ascontiguousarray(by_token.swapaxes(1, 2))

    shapes, inputs = (queries.shape, keys.shape, values.shape), (pack(queries), pack(keys), pack(values))
    query_spans, key_spans = (
        stage_spans(backend, np.arange(batch) * shape[2], np.full(batch, shape[2])) for shape in shapes[:2]
    )
    problem = Attention(*inputs, query_spans, key_spans, head_size, factor, behind, ahead)
    if merged is not None:
        s, h, i, j = (math.prod(merged.shape[axis + 1 :]) * (merged.shape[axis] > 1) for axis in range(4))
        problem = problem._replace(bias=backend.stage(merged.ravel()), bias_strides=(s, h, i, j))
    out, log_sum_exp = attend(backend, problem)

    def backward(dout: ArrayLike) -> tuple[Array, ...]:
        dy = pack(_real(dout, "dout", shapes[0])).buffer
        dq, dk, dv = (columns._replace(buffer=backend.empty(columns.buffer.shape)) for columns in inputs)
        backend.attention_backward(problem, out, log_sum_exp, dy, (dq, dk, dv))
        return tuple(unpack(part.buffer, shape) for part, shape in zip((dq, dk, dv), shapes, strict=True))

    return unpack(out, shapes[0]), backward


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    eps: float = 1e-5,
    *,
    device: str = "cpu",
    precision: str = "float32",
) -> Differentiated:
    """Normalise the last axis of `x`. The backward gives (dx, dweight, dbias)."""
    inputs = _features(x)
    weights = [_real(weight, "weight", inputs.shape[-1:]), _real(bias, "bias", inputs.shape[-1:])]
    return _SingleOp(device, precision).differentiate(
        ops.layer_norm, inputs, weights, eps=_finite(eps, "eps")
    )


def feed_forward(
    x: ArrayLike,
    w1: ArrayLike,
    b1: ArrayLike,
    w2: ArrayLike,
    b2: ArrayLike,
    activation: str = "relu",
    *,
    device: str = "cpu",
    precision: str = "float32",
) -> Differentiated:
    """activation(x · w1ᵀ + b1) · w2ᵀ + b2. The backward gives (dx, dw1, db1, dw2, db2)."""
    inputs = _features(x)
    first = _matrix(w1, "w1", inputs.shape[-1])
    second = _matrix(w2, "w2", len(first))
    weights = [first, _real(b1, "b1", first.shape[:1]), second, _real(b2, "b2", second.shape[:1])]
    if not isinstance(activation, str):
        raise InputError(f"activation must be a name, not {activation!r}")
    run = _SingleOp(device, precision)
    return run.differentiate(ops.feed_forward, inputs, weights, activation=activation)


class _SingleOp(Run):
    """Keeps one op's backward pass for good, where a tape would play it once."""

    training = True

    def record(
        self, out: Tensor, backward: Callable[[Buffer], None], *parameters: Parameter | None
    ) -> Tensor:
        self.watch(*parameters)
        self._pending = [backward]
        return out

    def differentiate(
        self, op: Callable[..., Tensor], inputs: Array, weights: list[Array], **options: Any
    ) -> Differentiated:
        backend, parameters, shape = self.backend, [Parameter(values) for values in weights], inputs.shape
        for parameter in parameters:
            parameter.move(backend.device, parameter.allocate(backend.device), None)
        x = self.tensor([inputs.reshape(-1, shape[-1])])
        out = op(x, *parameters, **options)
        op_backward, out_shape = self._pending.pop(), (*shape[:-1], out.width)

        def backward(dout: ArrayLike) -> tuple[Array, ...]:
            dy = backend.upload(_real(dout, "dout", out_shape).reshape(-1, out_shape[-1]))
            x.gradient.value = None
            for parameter in parameters:
                parameter.zero_gradient()
            op_backward(dy)
            return (x.grad().reshape(shape), *(parameter.gradient() for parameter in parameters))

        return out.numpy().reshape(out_shape), backward


def _array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None


def _real(values: ArrayLike, name: str, shape: tuple[int, ...] | None = None) -> Array:
    array = _array(values, name)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    return array.astype(np.float32, copy=False)


def _finite(value: object, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _features(x: ArrayLike) -> Array:
    array = _real(x, "x")
    if not array.ndim or not array.shape[-1]:
        raise InputError(f"x must be [..., width] with a width of at least 1, not {array.shape}")
    return array


def _matrix(values: ArrayLike, name: str, inputs: int) -> Array:
    array = _real(values, name)
    if array.ndim != 2 or array.shape[1] != inputs or not len(array):
        raise InputError(f"{name} must be [out, in] with in = {inputs} and out above 0, not {array.shape}")
    return array


def _check_heads(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    for name, shape in (("q", q), ("k", k), ("v", v)):
        if len(shape) != 4 or not shape[1] or not shape[3]:
            raise InputError(f"{name} must be [batch, heads, length, head_size] with heads, not {shape}")
    if k != v:
        raise InputError(f"k and v must have the same shape, not {k} and {v}")
    if (q[0], q[3]) != (k[0], k[3]):
        raise InputError(f"q and k must agree in batch and head_size, but have shapes {q} and {k}")
    if q[1] % k[1]:
        raise InputError(f"the {q[1]} heads of q cannot share the {k[1]} heads of k evenly")


def _compact(array: NDArray[Any], name: str, scores: tuple[int, ...]) -> NDArray[Any]:
    """The array with four axes, of size 1 wherever it is broadcast."""
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise InputError(
            f"{name} has shape {array.shape}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {scores}"
        )
    array = array[(None,) * (4 - array.ndim)]
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _merge(mask: ArrayLike | None, bias: ArrayLike | None, scores: tuple[int, ...]) -> Array | None:
    """One bias, -inf where the mask is False, no larger than the two of them need."""
    merged = None
    if bias is not None:
        given = _array(bias, "bias")
        if given.dtype == bool:
            raise InputError("bias is added to the scores, so it cannot be boolean; pass booleans as mask")
        with np.errstate(over="ignore"):  # float64's lowest values become -inf, as they are meant to
            merged = _real(_compact(given, "bias", scores), "bias")
        if not (merged < np.inf).all():
            raise InputError("bias may hold -inf, but not +inf or NaN")
    if mask is not None:
        allowed = _array(mask, "mask")
        if allowed.dtype != bool:
            raise InputError(
                f"mask must be boolean, True where a query may attend, not {allowed.dtype}; "
                "pass numbers to add to the scores as bias"
            )
        shown = np.float32(0) if merged is None else merged
        merged = np.where(_compact(allowed, "mask", scores), shown, np.float32(-np.inf))
    return merged
