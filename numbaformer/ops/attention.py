"""Multi-head attention within each sequence, and from each sequence to its memory."""

import math
from collections.abc import Callable
from functools import cache
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from numbaformer.core.decoding import Decoding
from numbaformer.core.kv_cache import Past
from numbaformer.core.module import Module, Parameter
from numbaformer.core.op import op
from numbaformer.core.shared_prefix import SharedPrefix
from numbaformer.core.tensor import OpContext, Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import (
    MULTIPLY,
    UNLIMITED,
    Attention,
    Backend,
    Buffer,
    Columns,
    DistanceBias,
    with_keys_gathered,
)
from numbaformer.ops.common import compute
from numbaformer.ops.linear import linear

_LONG = 1024  # tokens, above which a quantised encoder gains by attending in 16 bits


class PositionBias(Module):
    """A learned bias on attention's scores, by the distance from the query to the key.

    `table` is `[buckets, heads]`. `buckets` has an entry for each distance from -reach to reach: the row for
    a key that many places after its query. Keys that are further off take the first entry or the last.
    """

    def __init__(self, table: Parameter, buckets: ArrayLike) -> None:
        rows = np.asarray(buckets)
        if rows.ndim != 1 or len(rows) % 2 == 0 or rows.dtype.kind not in "iu" or rows.min() < 0:
            raise InputError(f"buckets must be an odd count of the table's rows, not {rows}")
        self.table, self.buckets = table, tuple(rows.tolist())

    def for_kernel(self, run: OpContext, heads: int) -> DistanceBias:
        rows = max(max(self.buckets) + 1, *self.table.shape[:1])
        run.check(self.table, "the position bias's table", (rows, heads))
        return DistanceBias(self.table, _staged(run.backend, self.buckets))


@cache
def _staged(backend: Backend, buckets: tuple[int, ...]) -> Buffer:
    """Staging them in each pass would cancel graph capture, and a graph goes on reading them."""
    return backend.stage(np.array(buckets, np.int32))


@op
def self_attention(
    qkv: Tensor,
    *,
    heads: int,
    key_heads: int | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    bias: PositionBias | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(scale · Q · Kᵀ + bias) · V, where `qkv` holds Q, K and V side by side.

    `scale` is 1 / sqrt(head_size) by default. With `causal` a token sees no later one; with `window`, only
    those fewer than that many places away.
    """
    run, layout, fused, qkv_gradient = qkv.run, qkv.layout, qkv.data, qkv.gradient
    backend, key_heads = run.backend, heads if key_heads is None else key_heads
    head_size = _head_size(qkv.width, heads + 2 * key_heads, heads, key_heads)
    width, key_width = heads * head_size, key_heads * head_size
    if not isinstance(bias, PositionBias | None):
        raise InputError(f"attention's bias must be a PositionBias, not {type(bias).__name__}")

    past = Past(Columns(fused, width, 2 * key_width), layout.spans)
    if isinstance(run, Decoding):
        if not causal:
            raise InputError("only causal self-attention can be decoded; run an encoder in a plain Run")
        past = run.extend(past.pairs, head_size, layout)
    elif isinstance(layout, SharedPrefix):
        past = Past(past.pairs, layout.whole.spans, layout.rows)
    elif not (run.training or causal or bias) and layout.tokens and layout.lengths.min() > _LONG:
        past = past.rounded(backend, head_size)
    problem = Attention(
        Columns(fused, 0, width),
        *_halves(past.pairs),
        layout.spans,
        past.spans,
        head_size,
        _scale(scale, head_size),
        *mask_rule(causal, window),
        dropout=run.dropout(dropout, layout),
        key_rows=past.rows,
        is_int16=past.is_int16,
        distance_bias=bias.for_kernel(run, heads) if bias else None,
    )
    out, log_sum_exp = attend(backend, problem, run.training)

    def backward(dout: Buffer) -> None:
        dqkv = backend.empty(fused.shape)
        dpairs = own = Columns(dqkv, width, 2 * key_width)
        if isinstance(layout, SharedPrefix):
            dpairs = Columns.of(backend.empty((layout.whole.tokens, own.width)))
        gradients = Columns(dqkv, 0, width), *_halves(dpairs)
        backend.attention_backward(with_keys_gathered(backend, problem), out, log_sum_exp, dout, gradients)
        if isinstance(layout, SharedPrefix):
            _sum_copies(backend, layout, dpairs, own)
        qkv_gradient.add(backend, dqkv)

    return run.record(Tensor(run, layout, out), backward, bias.table if bias else None)


@op
def cross_attention(
    queries: Tensor,
    memory: Tensor,
    weight: Parameter | Callable[[Tensor], Tensor],
    bias: Parameter | None = None,
    *,
    heads: int,
    key_heads: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention to the keys and values that `memory · weightᵀ + bias` holds side by side.

    A layer may stand in for the weight. The op calls it, so that decoding does so once for each source.
    """
    run, layout, backend = queries.run, queries.layout, queries.run.backend
    if not isinstance(memory, Tensor) or memory.run.backend is not backend:
        raise InputError("the memory must be a tensor on the same device and in the same precision")
    head_size = _head_size(queries.width, heads, heads, key_heads or heads)
    key_heads = count_key_heads(weight, head_size, key_heads or heads)

    def project() -> Tensor:
        own = run.adopt(memory)
        projected = linear(own, weight, bias) if isinstance(weight, Parameter) else weight(own)
        if heads % key_heads or projected.shape != (memory.layout.tokens, 2 * key_heads * head_size):
            raise InputError(
                f"{projected.width} columns are not keys and values for {heads} heads of {head_size}"
            )
        return projected

    if isinstance(run, Decoding):
        past = run.recall(lambda: project().data, head_size, layout, memory.layout)
        if past.pairs.width != 2 * key_heads * head_size:
            raise InputError("the KV cache holds another model's memory")
    elif len(memory.layout) != len(layout):
        raise InputError(f"{len(layout)} sequences cannot attend to a memory of {len(memory.layout)}")
    else:
        projected = project()
        past, pairs_gradient = Past(Columns.of(projected.data), memory.layout.spans), projected.gradient
    problem = Attention(
        Columns.of(queries.data),
        *_halves(past.pairs),
        layout.spans,
        past.spans,
        head_size,
        _scale(scale, head_size),
        dropout=run.dropout(dropout, layout),
        key_rows=past.rows,
        is_int16=past.is_int16,
    )
    (out, log_sum_exp), query_gradient = attend(backend, problem, run.training), queries.gradient

    def backward(dout: Buffer) -> None:
        dqueries, dpairs = backend.empty(out.shape), backend.empty(past.pairs.buffer.shape)
        backend.attention_backward(
            problem, out, log_sum_exp, dout, (Columns.of(dqueries), *_halves(Columns.of(dpairs)))
        )
        query_gradient.add(backend, dqueries)
        pairs_gradient.add(backend, dpairs)

    return run.record(Tensor(run, layout, out), backward)


def count_key_heads(weight: object, head_size: int, given: int) -> int:
    """A weight's shape tells how many it projects to, and a layer's caller must."""
    return max(1, sum(weight.shape[:1]) // (2 * head_size)) if isinstance(weight, Parameter) else given


def mask_rule(causal: bool, window: int | None) -> tuple[int, int]:
    """A query sees keys fewer than `behind` places before it and fewer than `ahead` places after it."""
    if window is not None and window < 1:
        raise InputError(f"window must be at least 1, not {window}")
    behind = UNLIMITED if window is None else min(window, UNLIMITED)
    return behind, 1 if causal else behind


def attend(backend: Backend, problem: Attention, training: bool = True) -> tuple[Buffer, Buffer]:
    """The heads' outputs side by side, and in `training` what the backward pass needs of their softmaxes."""
    tokens, width = problem.queries.buffer.shape[0], problem.queries.width
    out = backend.empty((tokens, width))
    log_sum_exp = backend.empty((tokens, width // problem.head_size), "float32") if training else None
    backend.attention(problem, out, log_sum_exp)
    return out, log_sum_exp


def _sum_copies(backend: Backend, layout: SharedPrefix, whole: Columns, target: Columns) -> None:
    """From a gradient for each token to one for each row. The prefix gets that of every sequence."""
    copies = backend.empty((len(layout) * layout.count, whole.width))
    means = backend.empty((layout.count, whole.width))
    backend.copy_rows(whole, layout.copies, Columns.of(copies), None)
    backend.mean_rows(copies, layout.copy_spans, means)
    backend.copy_rows(whole, layout.owners, target, None)
    backend.copy_rows(Columns.of(compute(backend, MULTIPLY, means, float(len(layout)))), None, target, None)


def _scale(scale: float | None, head_size: int) -> float:
    if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
        raise InputError(f"attention's scale must be a number above 0, not {scale!r}")
    return float(scale or head_size**-0.5)


def _head_size(width: int, parts: int, heads: int, key_heads: int) -> int:
    if heads < 1 or key_heads < 1 or heads % key_heads:
        raise InputError(f"{heads} query heads cannot share {key_heads} key heads evenly")
    if width % parts:
        raise InputError(f"a width of {width} does not divide into {parts} heads")
    return width // parts


def _halves(pairs: Columns) -> tuple[Columns, Columns]:
    half = pairs.width // 2
    return Columns(pairs.buffer, pairs.start, half), Columns(pairs.buffer, pairs.start + half, half)
