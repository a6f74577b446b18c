"""RoPE, or rotary positional encoding (Su and others, 2021)."""

from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer


@op
def rotate(x: Tensor, table: Parameter, *, heads: int) -> Tensor:
    """Rotate features i and i + head_size / 2 of each of x's first `heads` heads, as a point in a plane.

    `table` is `[max_length, head_size]`: for each position, the cosines of its angles and then their sines.
    The product of a rotated query and key depends only on how far apart their tokens are.
    """
    backend, layout, x_gradient = x.run.backend, x.layout, x.gradient
    if len(table.shape) != 2 or table.shape[1] % 2 or table.trainable:
        raise InputError(f"the table must be a frozen [max_length, even head_size], not {table.shape}")
    x.run.check(table, "the table of rotations", table.shape)
    if not 0 < heads * table.shape[1] <= x.width:
        raise InputError(f"a width of {x.width} does not hold {heads} heads of {table.shape[1]}")
    layout.check_reach(table.shape[0])

    def turned(values: Buffer, direction: float) -> Buffer:
        out = backend.empty(values.shape)
        backend.rotate(values, table, layout.positions.values, heads, direction, out)
        return out

    def backward(dy: Buffer) -> None:
        x_gradient.add(backend, turned(dy, -1.0))

    return x.run.record(Tensor(x.run, layout, turned(x.data, 1.0)), backward)
