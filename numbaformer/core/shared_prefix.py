"""A batch whose sequences all begin alike, as chats do with their system prompt.

Under a causal mask, and with no dropout, those tokens have the same activations in every sequence. So only
the first sequence has rows for them, and the others attend to its keys and values.
"""

import numpy as np

from numbaformer.core.layout import Integers, Layout, Sequences, stage_spans
from numbaformer.kernels.protocol import Backend, Buffer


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
        def staged(rows: Integers) -> Buffer:
            return backend.stage(rows.astype(np.int32))

        past = count * (np.arange(len(whole)) > 0)
        super().__init__(backend, whole.lengths - past, past, whole.row_keys)
        self.count, self.whole = count, whole
        self.has_row = whole.host_positions >= np.repeat(past, whole.lengths)  # for each token of `whole`
        # The row here of each token of `whole`, and the token of `whole` in each row here.
        self.rows = staged(np.where(self.has_row, self.has_row.cumsum() - 1, whole.host_positions))
        self.owners = staged(np.flatnonzero(self.has_row))
        # The tokens of `whole` that each row of the prefix stands for.
        self.copies = staged((np.arange(count)[:, None] + whole.starts).ravel())
        self.copy_spans = stage_spans(backend, len(whole) * np.arange(count), np.full(count, len(whole)))
