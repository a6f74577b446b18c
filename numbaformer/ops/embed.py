"""From token ids, positions and segments to embeddings."""

from numbaformer.core.module import Parameter
from numbaformer.core.op import op
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.kernels.protocol import Buffer
from numbaformer.ops.common import epilogue_backward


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
    if not isinstance(tokens, Tokens):
        raise InputError("this model reads token ids, not rows of floats: those need a Config's input_width")
    run, layout, indices = tokens.run, tokens.layout, tokens.indices
    backend, width = run.backend, table.shape[-1]
    run.check(table, "the embedding table", (table.shape[0], width))
    tokens.check_below(table.shape[0], "token id", "the vocabulary")
    if positions is not None:
        run.check(positions, "the position table", (positions.shape[0], width))
        layout.check_reach(positions.shape[0])
    drop = run.dropout(dropout, layout)
    out = backend.empty((layout.tokens, width))
    backend.embed(table, indices.values, scale, positions, layout.positions.values, drop, out)

    def backward(dy: Buffer) -> None:
        dy = epilogue_backward(backend, dy, drop, None)
        if table.grad is not None:
            backend.embed_backward(dy, indices, scale, table)
        if positions is not None and positions.grad is not None:
            backend.embed_backward(dy, layout.positions, 1.0, positions)

    return run.record(Tensor(run, layout, out), backward, table, positions)


@op
def embed_positions(like: Tensor, table: Parameter) -> Tensor:
    """For each row of `like`, the table's row for its place in its sequence."""
    run, layout = like.run, like.layout
    layout.check_reach(table.shape[0])
    return embed(Tokens(run, layout, layout.host_positions, run.training), table)


@op
def embed_segments(tokens: Tokens, table: Parameter) -> Tensor:
    """Row 1 of the table for the second text of a `Paired` sequence, if it has that row; else row 0."""
    return embed(tokens.segment_ids(table.shape[0]), table)
