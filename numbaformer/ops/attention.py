"""Multi-head attention within each sequence, and from each sequence to its memory."""

from numbaformer.core.decoding import Decoding
from numbaformer.core.module import Parameter
from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import UNLIMITED, Attention, Backend, Buffer, Columns, Epilogue
from numbaformer.ops.common import check_projection, projection_backward


@op
def self_attention(
    qkv: Tensor,
    *,
    heads: int,
    key_heads: int | None = None,
    causal: bool = False,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(Q · Kᵀ / sqrt(head_size)) · V, where `qkv` holds Q, K and V side by side.

    With `causal` a token sees no later one; with `window`, only those fewer than that many places away.
    """
    run, layout, fused, qkv_gradient = qkv.run, qkv.layout, qkv.data, qkv.gradient
    backend, key_heads = run.backend, heads if key_heads is None else key_heads
    head_size = _head_size(qkv.width, heads + 2 * key_heads, heads, key_heads)
    width, key_width = heads * head_size, key_heads * head_size
    behind, ahead = mask_rule(causal, window)

    pairs, key_spans, key_rows = Columns(fused, width, 2 * key_width), layout.spans, None
    if isinstance(run, Decoding):
        if not causal:
            raise InputError("only causal self-attention can be decoded; run an encoder in a plain Run")
        pairs, key_spans, key_rows = run.extend(pairs, layout)
    problem = Attention(
        Columns(fused, 0, width),
        *_halves(pairs),
        layout.spans,
        key_spans,
        head_size,
        head_size**-0.5,
        behind,
        ahead,
        dropout=run.dropout(dropout, layout),
        key_rows=key_rows,
    )
    out, log_sum_exp = attend(backend, problem, run.training)

    def backward(dout: Buffer) -> None:
        dqkv = backend.empty(fused.shape)
        gradients = Columns(dqkv, 0, width), *_halves(Columns(dqkv, width, 2 * key_width))
        backend.attention_backward(problem, out, log_sum_exp, dout, gradients)
        qkv_gradient.add(backend, dqkv)

    return run.record(Tensor(run, layout, out), backward)


@op
def cross_attention(
    queries: Tensor,
    memory: Tensor,
    weight: Parameter,
    bias: Parameter | None = None,
    *,
    heads: int,
    dropout: float = 0.0,
) -> Tensor:
    """Attention to the keys and values that `memory · weightᵀ + bias` holds side by side.

    The projection belongs to the op so that decoding can do it once for a sentence, not once a token.
    """
    run, layout, backend = queries.run, queries.layout, queries.run.backend
    if not isinstance(memory, Tensor) or memory.run.backend is not backend:
        raise InputError("the memory must be a tensor on the same device and in the same precision")
    source, query_gradient, memory_gradient = memory.data, queries.gradient, memory.gradient
    width, pair_width = queries.width, check_projection(queries, memory.width, weight, bias)
    head_size = _head_size(width, heads, heads, heads)
    if pair_width % (2 * head_size) or heads % (pair_width // (2 * head_size)):
        raise InputError(f"{pair_width} columns are not keys and values for {heads} heads of {head_size}")

    def project() -> Buffer:
        projected = backend.empty((source.shape[0], pair_width))
        backend.linear(source, weight, bias, projected, Epilogue())
        return projected

    if isinstance(run, Decoding):
        pairs, key_spans = run.recall(project, layout, memory.layout)
    elif len(memory.layout) != len(layout):
        raise InputError(f"{len(layout)} sequences cannot attend to a memory of {len(memory.layout)}")
    else:
        pairs, key_spans = project(), memory.layout.spans
    problem = Attention(
        Columns(queries.data, 0, width),
        *_halves(Columns(pairs, 0, pair_width)),
        layout.spans,
        key_spans,
        head_size,
        head_size**-0.5,
        dropout=run.dropout(dropout, layout),
    )
    out, log_sum_exp = attend(backend, problem, run.training)

    def backward(dout: Buffer) -> None:
        dqueries, dpairs = backend.empty(out.shape), backend.empty(pairs.shape)
        gradients = Columns(dqueries, 0, width), *_halves(Columns(dpairs, 0, pair_width))
        backend.attention_backward(problem, out, log_sum_exp, dout, gradients)
        query_gradient.add(backend, dqueries)
        projection_backward(backend, dpairs, source, weight, bias, memory_gradient)

    return run.record(Tensor(run, layout, out), backward, weight, bias)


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


def _head_size(width: int, parts: int, heads: int, key_heads: int) -> int:
    if heads < 1 or key_heads < 1 or heads % key_heads:
        raise InputError(f"{heads} query heads cannot share {key_heads} key heads evenly")
    if width % parts:
        raise InputError(f"a width of {width} does not divide into {parts} heads")
    return width // parts


def _halves(pairs: Columns) -> tuple[Columns, Columns]:
    half = pairs.width // 2
    return Columns(pairs.buffer, pairs.start, half), Columns(pairs.buffer, pairs.start + half, half)
