"""A batch whose sequences all begin alike, as chats do with their system prompt.

Under a causal mask, and with no dropout, those tokens have the same activations in every sequence. So only
the first sequence has rows for them, and the others attend to its keys and values.
"""

import numpy as np

from numbaformer.core.layout import Layout, Sequences, stage_rows, stage_spans
from numbaformer.kernels.protocol import Backend


def count_shared(sequences: Sequences) -> int:
    """The length of their longest common prefix."""
    prefix = np.asarray(sequences[0] if len(sequences) else ())
    for ids in sequences:
        differs = np.append(prefix[: len(ids)] != ids[: len(prefix)], True)
        prefix = prefix[: differs.argmax()]
    return len(prefix)


class SharedPrefix(Layout):
    """The sequences of `whole`, of which all but the first start after `count` tokens.

    Self-attention knows where to find those. No other op that mixes tokens does.
    """

    def __init__(self, backend: Backend, whole: Layout, count: int) -> None:
        past = count * (np.arange(len(whole)) > 0)
        super().__init__(backend, whole.lengths - past, past, whole.row_keys)
        self.count, self.whole = count, whole
        self.has_row = whole.host_positions >= np.repeat(past, whole.lengths)  # for each token of `whole`
        # The row here of each token of `whole`, and the token of `whole` in each row here.
        self.rows = stage_rows(
            backend, np.where(self.has_row, self.has_row.cumsum() - 1, whole.host_positions)
        )
        self.owners = stage_rows(backend, np.flatnonzero(self.has_row))
        # The tokens of `whole` that each row of the prefix stands for.
        self.copies = stage_rows(backend, (np.arange(count)[:, None] + whole.starts).ravel())
        self.copy_spans = stage_spans(backend, len(whole) * np.arange(count), np.full(count, len(whole)))
