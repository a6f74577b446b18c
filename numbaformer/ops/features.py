"""Taking some of each token's features, and putting features side by side."""

from itertools import accumulate

from numbaformer.core.op import Graph, Symbol, onnx_rule, op
from numbaformer.core.operators import OPERATORS
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Backend, Buffer, Columns
from numbaformer.ops.common import check_beside, filled


def _index(x: Tensor, index: object) -> Tensor:
    """`x[..., a:b]`."""
    match index:
        case (rows, slice(step=None | 1) as features) if rows in (..., slice(None)):
            start, stop, _ = features.indices(x.width)
            return take_features(x, start, stop)
    raise InputError(f"a tensor takes only [..., a:b], not [{index}]: ops.select picks tokens")


OPERATORS["index"] = _index


@op
def take_features(x: Tensor, start: int, stop: int) -> Tensor:
    if not 0 <= start < stop <= x.width:
        raise InputError(f"{start}:{stop} takes none of {x.width} features")
    backend, shape, x_gradient = x.run.backend, x.shape, x.gradient

    def backward(dy: Buffer) -> None:
        dx = filled(backend, shape, 0.0)
        backend.copy_rows(Columns.of(dy), None, Columns(dx, start, stop - start), None)
        x_gradient.add(backend, dx)

    out = _copy(backend, Columns(x.data, start, stop - start))
    return x.run.record(Tensor(x.run, x.layout, out), backward)


@onnx_rule(take_features)
def _(graph: Graph, x: Symbol, start: int, stop: int) -> str:
    return graph.node("Slice", x.value, [start], [stop], [2])


@op
def concatenate(x: Tensor, *others: Tensor) -> Tensor:
    """For each token, x's features followed by each other tensor's."""
    for other in others:
        check_beside(x, other, "each part")
    backend, parts = x.run.backend, (x, *others)
    *starts, total = accumulate((part.width for part in parts), initial=0)
    places = [(part.gradient, start, part.width) for part, start in zip(parts, starts, strict=True)]
    out = backend.empty((x.layout.tokens, total))
    for part, start in zip(parts, starts, strict=True):
        backend.copy_rows(Columns.of(part.data), None, Columns(out, start, part.width), None)

    def backward(dy: Buffer) -> None:
        for gradient, start, width in places:
            gradient.add(backend, _copy(backend, Columns(dy, start, width)))

    return x.run.record(Tensor(x.run, x.layout, out), backward)


@onnx_rule(concatenate)
def _(graph: Graph, x: Symbol, *others: Symbol) -> str:
    return graph.node("Concat", *(part.value for part in (x, *others)), axis=2)


def _copy(backend: Backend, columns: Columns) -> Buffer:
    out = backend.empty((columns.buffer.shape[0], columns.width))
    backend.copy_rows(columns, None, Columns.of(out), None)
    return out
