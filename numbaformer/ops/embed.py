"""From token ids to vectors."""

from numbaformer.core.module import Parameter
from numbaformer.core.run import op
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import closing_backward


@op
def embed(
    tokens: Tokens,
    table: Parameter,
    positions: Parameter | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """dropout(scale · table[id] + positions[the token's place in its sequence])."""
    run, layout, indices = tokens.run, tokens.layout, tokens.indices
    backend, width = run.backend, table.shape[-1]
    run.check(table, "the embedding table", (table.shape[0], width))
    tokens.check_below(table.shape[0], "token id", "the vocabulary")
    if positions is not None:
        limit = positions.shape[0]
        run.check(positions, "the position table", (limit, width))
        if layout.reach > limit:
            longest = layout.sequence_of(int(layout.host_positions.argmax()))
            raise InputError(f"sequence {longest} has {layout.reach} positions, but max_length is {limit}")
    drop = run.dropout(dropout, layout)
    out = backend.empty((layout.tokens, width))
    backend.embed(table, indices.values, scale, positions, layout.positions.values, drop, out)

    def backward(dy: Buffer) -> None:
        dy = closing_backward(backend, dy, drop, None)
        if table.grad is not None:
            backend.embed_backward(dy, indices, scale, table)
        if positions is not None and positions.grad is not None:
            backend.embed_backward(dy, layout.positions, 1.0, positions)

    return run.record(Tensor(run, layout, out), backward)
