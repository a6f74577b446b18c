"""Graph capture and replay, which take Python out of decoding.

From one token to the next, a pass of the model makes the same launches on the same buffers. Only indices
differ: the ids, the positions, and the slots of the KV cache. So while the count of sequences stays the same,
a pass is captured as a graph, and replayed with new indices. Any work on the host cancels a capture.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbaformer.core.decoding import CacheIndices, Decoding
from numbaformer.core.kv_cache import Appended
from numbaformer.core.layout import Integers, Layout
from numbaformer.core.module import Parameter
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.inference.scores import MOST_ON_DEVICE, Candidates, best_candidates
from numbaformer.kernels.protocol import Backend, Buffer, Graph


class _Step(NamedTuple):
    """It holds buffers and no tensor: a tensor's reference to its run would keep the KV cache alive."""

    graph: Graph
    key: tuple[int, ...]  # all that its launches depend on
    vocab_size: int  # the shortest table that its ids were checked against
    ids: Buffer
    layout: Layout
    indices: CacheIndices
    hidden: Buffer


class ReplayedSteps:
    """Passes of a model over one new token a sequence."""

    def __init__(self, run: Decoding) -> None:
        self._run, self._last_count = run, 0
        self._captured: _Step | None = None
        self.replays = False  # whether the latest capture gave a graph

    def __call__(self, new: Appended, ids: Integers, forward: Callable[[Tokens], Tensor]) -> Tensor:
        """The next step may overwrite the result."""
        run, step = self._run, self._captured
        key = len(ids), run.cache.version, Parameter.changes
        is_steady, self._last_count = self._last_count in (0, len(ids)), len(ids)
        if step and step.key == key and step.graph.is_valid() and _fits(step, new, ids):
            return self._replay(step, new, ids)
        self._captured = step = None  # its buffers go back to the pool first
        tokens = Tokens(run, run.begin(new), ids)
        if not is_steady or any(layer.shape[0] < run.cache.capacity for layer in run.cache.layers):
            return forward(tokens)  # this pass enlarges the cache, or is unlikely to come again
        with run.backend.capture() as graph:
            hidden = forward(tokens)
        self.replays = graph is not None and graph.is_valid()
        if graph and self.replays:
            self._captured = _Step(
                graph, key, tokens.limit, tokens.indices.values, tokens.layout, run.indices, hidden.data
            )
        return hidden

    def _replay(self, step: _Step, new: Appended, ids: Integers) -> Tensor:
        update, indices, cache = step.graph.update, step.indices, self._run.cache
        update(step.ids, ids)
        update(step.layout.positions.values, new.past)
        update(indices.slots, new.slots)
        update(indices.block_table, cache.block_table[new.sequences].ravel())
        starts = np.arange(len(ids)) * cache.block_table.shape[1]
        update(indices.spans.bounds, np.array([starts, new.past + 1]).T)
        for spans, memory in zip(indices.memory_spans, cache.memories, strict=True):
            update(spans.bounds, memory.bounds[new.sequences])
        step.graph.replay()
        return Tensor(self._run, step.layout, step.hidden)


def _fits(step: _Step, new: Appended, ids: Integers) -> bool:
    """The checks that the ops made. If one fails, a pass in Python gives its message."""
    listed = ids.tolist()
    return bool(
        0 <= min(listed) <= max(listed) < step.vocab_size and max(new.past.tolist()) < step.layout.limit
    )


class DeviceCandidates(NamedTuple):
    backend: Backend
    ids: Buffer
    log_probs: Buffer

    @classmethod
    def find(cls, backend: Backend, logits: Buffer, count: int) -> "DeviceCandidates":
        shape = logits.shape[0], count
        ids, log_probs = backend.empty(shape, np.int32), backend.empty(shape, np.float32)
        backend.best_candidates(logits, ids, log_probs)
        return cls(backend, ids, log_probs)

    def download(self) -> Candidates:
        return Candidates(self.backend.download(self.ids), self.backend.download(self.log_probs))


class _Scoring(NamedTuple):
    graph: Graph | None
    key: tuple[int, ...]
    hidden: Buffer
    found: DeviceCandidates


class ReplayedScoring:
    """From hidden rows to the likeliest next tokens. A replayed step leaves its rows in the same buffer."""

    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        self._logits = logits
        self._last: _Scoring | None = None
        self.latest_logits: Buffer | None = None  # the next call may overwrite them

    def __call__(self, hidden: Tensor, count: int) -> Candidates:
        backend, last, key = hidden.run.backend, self._last, (count, Parameter.changes)
        if last and last.hidden is hidden.data and last.key == key and last.graph and last.graph.is_valid():
            last.graph.replay()
            return last.found.download()
        self._last = last = self.latest_logits = None  # its logits go back to the pool first
        if count > MOST_ON_DEVICE:
            return best_candidates(self._logits(hidden).numpy(), count)
        with backend.capture() as graph:
            self.latest_logits = self._logits(hidden).data
            found = DeviceCandidates.find(backend, self.latest_logits, count)
        self._last = _Scoring(graph, key, hidden.data, found)
        return found.download()
