"""An engine that keeps its last text's KV cache, so that a chat's earlier turns are read only once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Parameter
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.rows import NativeRows
from numbaformer.inference.search import Candidates, Integers, Rows, Tokens
from numbaformer.inference.strategy import GREEDY, Strategy


class RememberingEngine(NativeEngine):
    """For one text at a time."""

    _last: tuple[NativeRows, list[int], int] | None = None  # the rows, their tokens, and the weights' version

    def start(
        self,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: Strategy = GREEDY,
    ) -> Rows:
        last, self._last = self._last, None
        if len(prefixes) > 1 or sources is not None or strategy.beams > 1:
            return super().start(prefixes, sources, steps, strategy)
        prompt = list(map(int, prefixes[0]))
        if last and last[2] == Parameter.changes and (known := count_shared(last[1], prompt[:-1])):
            rows = last[0]
            rows.resume(known, prompt[known:])
        else:
            rows = self.prefill(prefixes, None, steps, strategy)
        if not rows.decoder.cache.host_layers:
            self._last = rows, prompt, Parameter.changes
        return _Noted(self.hasten(rows, prefixes, None, steps, strategy), prompt)


def count_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class _Noted:
    """Adds each token to `text` once the cache holds it."""

    def __init__(self, rows: Rows, text: list[int]) -> None:
        self._rows, self._text = rows, text

    def candidates(self, count: int) -> Candidates:
        return self._rows.candidates(count)

    def logits(self) -> NDArray[np.float32]:
        return self._rows.logits()

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self._rows.advance(parents, tokens)
        self._text.append(int(tokens[0]))
