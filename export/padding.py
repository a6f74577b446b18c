"""What a graph has in place of a layout and a decoding run: masks over padded batches, and a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numbaformer.export.graph import Graph

END = 2**62  # of a slice


class Cache:
    """Hugging Face's `past_key_values` inputs and `present` outputs, `[batch, heads, length, head_size]`.

    A translator's `switch` is its `use_cache_branch`. While that is False, the past is ignored.
    A recurrent state has one head, and a length of 1, or of 0 before the first token.
    """

    def __init__(self, graph: Graph, switch: str | None = None) -> None:
        self.graph, self.switch = graph, switch
        self.layers = {"decoder": 0, "encoder": 0, "recurrent": 0}

    def past_length(self) -> str:
        """int64 [1]. Only a translator needs it, since its decoder has no mask to count."""
        assert self.switch is not None
        if not self.layers["decoder"]:
            return self.graph.value([0])
        length = self.graph.node("Shape", "past_key_values.0.decoder.key", start=2, end=3)
        return self.graph.node("Mul", length, self.graph.cast(self.switch, np.int64))

    def extend(self, new: list[str], heads: int, head_size: int) -> list[str]:
        """Self-attention's keys and values: the past ones, then these."""
        graph = self.graph

        def join(past: list[str]) -> list[str]:
            return [graph.node("Concat", old, part, axis=2) for old, part in zip(past, new, strict=True)]

        lengths = ("past_sequence_length", "total_sequence_length")
        return self._carry("decoder", heads, head_size, lengths, join, lambda: self._copy(new))

    def recall(self, project: Callable[[], list[str]], heads: int, head_size: int) -> list[str]:
        """The memory's keys and values, projected on the first pass only."""
        lengths = ("past_encoder_sequence_length", "present_encoder_sequence_length")
        return self._carry("encoder", heads, head_size, lengths, self._copy, project)

    def resume(self, run: Callable[[list[str]], list[str]], kinds: Sequence[str], units: int) -> str:
        """`run` maps a recurrence's states, `[batch, 1, units]` each, to its output and its next states."""
        graph, node = self.graph, self.graph.node
        pasts, lasts = self._past_states(kinds, units), []
        for past in pasts.values():
            shape = node("Concat", node("Shape", past, end=1), [1, 1, units], axis=0)
            then_zeros = node("Concat", past, node("ConstantOfShape", shape), axis=2)
            first = node("Slice", then_zeros, [0], [1], [2])  # the past state, or zeros if there is none
            lasts.append(node("Squeeze", first, [1]))
        out, *present = run(lasts)
        for name, state in zip(pasts, present, strict=True):
            self._pass_on(name, graph.node("Unsqueeze", state, [1]), units)
        return out

    def _past_states(self, kinds: Sequence[str], units: int) -> dict[str, str]:
        graph, layer, pasts = self.graph, self.layers["recurrent"], {}
        self.layers["recurrent"] += 1
        for kind in kinds:
            name = f"{layer}.decoder.{kind}" if self.switch else f"{layer}.{kind}"
            past = graph.input(f"past_key_values.{name}", np.float32, ("batch_size", 1, "past_states", units))
            pasts[name] = self._switched(past)
        return pasts

    def _switched(self, state: str) -> str:
        """A recurrent state, which is emptied while the switch is False."""
        if self.switch is None:
            return state
        return self.graph.node("Slice", state, [0], self.graph.cast(self.switch, np.int64), [2])

    def _pass_on(self, name: str, state: str, units: int) -> None:
        self.graph.output(f"present.{name}", state, ("batch_size", 1, 1, units))

    def _copy(self, values: list[str]) -> list[str]:
        return [self.graph.node("Identity", value) for value in values]

    def _carry(
        self,
        side: str,
        heads: int,
        head_size: int,
        lengths: tuple[str, str],
        with_past: Callable[[list[str]], list[str]],
        without_past: Callable[[], list[str]],
    ) -> list[str]:
        graph, layer = self.graph, self.layers[side]
        self.layers[side] += 1
        names = [f"{layer}.{side}.{kind}" if self.switch else f"{layer}.{kind}" for kind in ("key", "value")]
        before, after = (("batch_size", heads, length, head_size) for length in lengths)
        past = [graph.input(f"past_key_values.{name}", np.float32, before) for name in names]
        if self.switch is None:
            present = with_past(past)
        else:
            present = graph.choose(self.switch, lambda: with_past(past), without_past)
        for name, value in zip(names, present, strict=True):
            graph.output(f"present.{name}", value, after)
        return present


@dataclass(eq=False)
class Padding:
    """Which places of a padded batch hold tokens. Padding may lie anywhere, so positions are counted."""

    graph: Graph
    mask: str  # int64 [batch, past + length]: 1 for a token
    length: str | None = None  # int64 [1]: how many of those places are new, when there is a cache
    cache: Cache | None = None
    is_pooled: bool = False

    @cached_property
    def is_token(self) -> str:
        """The mask as booleans."""
        return self.graph.cast(self.mask, np.bool_)

    @cached_property
    def key_positions(self) -> str:
        """int64 [batch, past + length]. Padding takes the position of the token before it, or 0."""
        node = self.graph.node
        return node("Max", node("Sub", node("CumSum", self.mask, 1), 1), 0)

    @cached_property
    def positions(self) -> str:
        """int64 [batch, length]."""
        return self._newest(self.key_positions)

    @cached_property
    def distances(self) -> str:
        """int64 [batch, length, past + length]: how many places each key lies after each query."""
        node = self.graph.node
        return node("Sub", node("Unsqueeze", self.key_positions, [1]), node("Unsqueeze", self.positions, [2]))

    @cached_property
    def new_mask(self) -> str:
        """int64 [batch, length]."""
        return self._newest(self.mask)

    @cached_property
    def counts(self) -> str:
        """int64 [batch, 1]: each sequence's length."""
        return self.graph.node("ReduceSum", self.mask, [1])

    @cached_property
    def pooled(self) -> "Padding":
        """The same sequences with one place each."""
        return Padding(self.graph, self.graph.node("Clip", self.counts, 1, 1), is_pooled=True)

    @property
    def dense(self) -> "Padding":
        """The padding of the values that `unpack` gives."""
        return self

    @property
    def by_place(self) -> "Padding":
        """The padding of the values that `by_head` gives."""
        return self

    def pack(self, value: str) -> str:
        """From `[batch, length, ...]` to the form in which rules get their tensors."""
        return value

    def unpack(self, value: str) -> str:
        return value

    def by_head(self, value: str, heads: list[int], head_size: int) -> list[str]:
        """Adjacent groups of heads, each as `[batch, heads, length, head_size]`."""
        by_token = self.graph.node("Reshape", value, [0, 0, sum(heads), head_size])
        by_head = self.graph.node("Transpose", by_token, perm=[0, 2, 1, 3])
        return self.graph.multiple(len(heads), "Split", by_head, heads, axis=1) if heads[1:] else [by_head]

    def by_token(self, value: str, heads: int, head_size: int) -> str:
        """The way back, for one group."""
        by_token = self.graph.node("Transpose", value, perm=[0, 2, 1, 3])
        return self.graph.node("Reshape", by_token, [0, 0, heads * head_size])

    def _newest(self, values: str) -> str:
        if self.length is None:
            return values
        return self.graph.node("Slice", values, self.graph.node("Neg", self.length), [END], [1])


class Padded(NamedTuple):
    """A tensor as rules see it, `[batch, length, width]`; or token ids, `[batch, length]`.

    With a `Packing`, the batch is one row of all the tokens.
    """

    value: str
    padding: Padding
    width: int = 0

    def unpacked(self) -> "Padded":
        return Padded(self.padding.unpack(self.value), self.padding.dense, self.width)
