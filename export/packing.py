"""An encoder's batch without its padding: the tokens end to end, as the kernels have them.

Only attention needs a row for each sequence. It must move each head's features anyway, and one `Gather` does
both. It puts a sequence's tokens first, so where the padding lay cannot change even the order of a sum.
"""

from functools import cached_property

import numpy as np

from numbaformer.export.padding import END, Padded, Padding


class Packing(Padding):
    """Values are `[1, tokens, width]`."""

    @cached_property
    def dense(self) -> Padding:
        return Padding(self.graph, self.mask)

    @cached_property
    def by_place(self) -> Padding:
        is_token = self.graph.node("Less", self._places, self.counts)
        padding = Padding(self.graph, self.graph.cast(is_token, np.int64))
        padding.is_token = is_token
        return padding

    @cached_property
    def counts(self) -> str:
        return self.dense.counts

    @cached_property
    def positions(self) -> str:
        return self.pack(self.dense.positions)

    @cached_property
    def new_mask(self) -> str:
        return self.pack(self.mask)

    def pack(self, value: str) -> str:
        return self.graph.node("GatherND", value, self._origins)

    def unpack(self, value: str) -> str:
        node = self.graph.node

        def build() -> str:
            rows = self.graph.shared(
                (self, "rows"), lambda: node("GatherElements", self._rows, self.dense.positions, axis=1)
            )
            return node("Gather", node("Squeeze", value, [0]), rows)

        return self.graph.shared((self, value), build)

    def by_head(self, value: str, heads: list[int], head_size: int) -> list[str]:
        node, total = self.graph.node, sum(heads)

        def pieces(start: int, count: int) -> str:
            """`[batch, count, longest]`: where these heads lie, when each head of each token is a row."""
            firsts = self.graph.shared(
                (self, total), lambda: node("Mul", node("Unsqueeze", self._rows, [1]), total)
            )
            own = np.arange(start, start + count)[:, None]
            return self.graph.shared((self, total, start, count), lambda: node("Add", firsts, own))

        rows = node("Reshape", value, [-1, head_size])
        return [node("Gather", rows, pieces(sum(heads[:i]), count)) for i, count in enumerate(heads)]

    def by_token(self, value: str, heads: int, head_size: int) -> str:
        node = self.graph.node

        def pieces() -> str:
            """`[1, tokens, heads]`."""
            sequences = node("Slice", self._origins, [0], [1], [2])
            own = node("Add", node("Mul", sequences, heads), np.arange(heads))
            return node("Add", node("Mul", own, self._longest), node("Unsqueeze", self.positions, [2]))

        rows = node("Reshape", value, [-1, head_size])
        gathered = node("Gather", rows, self.graph.shared((self, "by token", heads), pieces))
        return node("Reshape", gathered, [1, -1, heads * head_size])

    def strided(self, value: str, stride: int) -> Padded:
        """Every `stride`th token of each sequence."""
        node = self.graph.node
        mask, rows = (
            node("Slice", each, [0], [END], [1], [stride]) for each in (self.by_place.mask, self._rows)
        )
        kept = Packing(self.graph, mask)
        return Padded(node("Gather", node("Squeeze", value, [0]), kept.pack(rows)), kept)

    @cached_property
    def _origins(self) -> str:
        """`[1, tokens, 2]`: each one's sequence and place. A batch of only padding keeps all its places."""
        node = self.graph.node
        is_kept = node("Equal", self.mask, node("ReduceMax", self.mask))
        return node("Unsqueeze", node("Transpose", node("NonZero", is_kept)), [0])

    @cached_property
    def _longest(self) -> str:
        return self.graph.node("Max", self.graph.node("ReduceMax", self.counts, keepdims=0), 1)

    @cached_property
    def _places(self) -> str:
        return self.graph.node("Range", 0, self._longest, 1)

    @cached_property
    def _rows(self) -> str:
        """`[batch, longest]`: each sequence's tokens, and then its last one again."""
        node = self.graph.node
        starts = node("CumSum", self.counts, 0, exclusive=1)
        return node("Add", starts, node("Min", self._places, node("Sub", self.counts, 1)))
