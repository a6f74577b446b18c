"""Graph replay for an encoder that is given one short text at a time, when Python takes as long as kernels.

Two texts of the same length make the same launches. So the first of each length is captured as a graph, and
later ones replay it with their own ids. The graphs last from call to call, until the model is changed.
"""

import threading
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from numbaformer.core.layout import Sequences, holds_rows, pack, pack_segments
from numbaformer.core.module import Module, Parameter
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.kernels.protocol import Graph

_MOST_TOKENS = 128  # on a longer text, Python runs while the kernels do


class _Snapshot:
    """Every attribute of a model's modules, so as to notice when one is replaced, added or removed."""

    def __init__(self, model: Module) -> None:
        self._model, self._weights = model, Parameter.changes
        self._containers: list[Iterable[Any]] = []
        self.is_ours = True  # a user's own code may do anything in a pass, and a replay would skip it
        self._visit(model, set())
        self._containers.append([self])  # a last item, which any change of length would move
        self._values = list(chain.from_iterable(self._containers))

    def _visit(self, value: Any, seen: set[int]) -> None:
        if callable(value):
            self.is_ours &= type(value).__module__.startswith("numbaformer.")
        if not isinstance(value, Module | dict | list | tuple) or id(value) in seen:
            return
        seen.add(id(value))
        fields = vars(value) if isinstance(value, Module) else value
        children = fields.values() if isinstance(fields, dict) else fields
        self._containers.append(children)
        for child in children:
            self._visit(child, seen)

    def matches(self, model: Module) -> bool:
        if model is not self._model or Parameter.changes != self._weights:
            return False
        return all(map(is_, chain.from_iterable(self._containers), self._values))


class _Pass(NamedTuple):
    graph: Graph
    tokens: Tokens
    hidden: Tensor


class ReplayedEncoder:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # the graphs share their memory
        self._snapshot: _Snapshot | None = None
        self._graphs: Any = None
        self._passes: dict[tuple[str, int], _Pass | None] = {}  # None if the capture was cancelled

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no graphs."""
        return ReplayedEncoder, ()

    def __call__(self, model: Any, run: Run, sequences: Sequences) -> Tensor | None:
        """The hidden rows, or None if the caller must make the pass itself."""
        if run.backend.device != "cpu" or len(sequences) != 1 or holds_rows(sequences):
            return None
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self._encode(model, run, sequences)
        finally:
            self._lock.release()

    def _encode(self, model: Any, run: Run, sequences: Sequences) -> Tensor | None:
        ids, _ = pack(sequences)
        if not 0 < len(ids) <= _MOST_TOKENS:
            return None
        backend: Any = run.backend
        if self._snapshot is None or not self._snapshot.matches(model):
            self._passes, self._graphs, self._snapshot = {}, backend.lasting_graphs(), _Snapshot(model)
        key = backend.precision, len(ids)
        found = self._passes.get(key)
        if not self._snapshot.is_ours or backend.listeners or (found is None and key in self._passes):
            return None
        if found is None or not found.graph.is_valid():
            found = self._capture(model, run.tokens(sequences))
            self._passes[key] = found if found.graph.is_valid() else None
        elif ids.min() < 0 or ids.max() >= found.tokens.limit:
            return None  # and the ops give their message
        else:
            segments = pack_segments(sequences)
            found.graph.update(found.tokens.indices.values, ids)
            staged = found.tokens.segment_ids(2).indices.values
            found.graph.update(staged, np.zeros_like(ids) if segments is None else segments)
            found.graph.replay()
        return Tensor(run, found.hidden.layout, backend.upload(found.hidden.data))

    def _capture(self, model: Any, tokens: Tokens) -> _Pass:
        for count in (1, 2):  # staging them in the pass would cancel the capture
            tokens.segment_ids(count)
        with self._graphs.capture() as graph:
            hidden = model.encode(tokens)
        return _Pass(graph, tokens, hidden)
