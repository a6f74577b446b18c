"""A batch that a native model is writing, as `search.Rows`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.decoding import LooksAheadError
from numbaformer.core.run import Run
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.search import Candidates, Integers, Tokens, best_candidates

_LOGITS_AT_ONCE = 1 << 21  # they stay in L3
_FEWEST_ROWS = 512  # each chunk of rows reads the weights again, which fewer would not repay
_PYTHON_WORK = 1 << 23  # multiply-adds that take about half as long as the Python of one block


class NativeRows:
    def __init__(
        self, decoder: Decoder, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None
    ) -> None:
        self.decoder, config = decoder, decoder.model.config
        self.sequences, self.hidden = decoder.admit(prefixes, sources)
        self._live = len(prefixes)  # any further rows are filler
        self._most_filler = _PYTHON_WORK // (config.width * (6 * config.width + 2 * config.ffn_width))
        self._most_scored = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // config.vocab_size)

    def resume(self, kept: int, tokens: Tokens) -> None:
        """Make the only row its first `kept` tokens, followed by these."""
        self.decoder.cache.truncate(self.sequences, np.array([kept]))
        self.hidden = self.decoder.extend(self.sequences, [tokens])

    def candidates(self, count: int) -> Candidates:
        rows, live = len(self.sequences), self._live
        if rows == live <= self._most_scored:
            return self.decoder.candidates(self.hidden, count)
        total = -(-live // self._most_scored)
        chunks = np.arange(rows) * total // live  # the filler's are past the last
        found = [self.decoder.candidates(ops.select(self.hidden, chunks == i), count) for i in range(total)]
        return Candidates(*map(np.concatenate, zip(*found, strict=True)))

    def logits(self) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self.decoder.model.logits(self.hidden).numpy()
        return logits[: self._live]

    def advance(self, parents: Integers, tokens: Integers) -> None:
        """When only a few rows leave, copies of the last fill their places, so the graph can be replayed."""
        rows, self._live, cache = len(self.sequences), len(parents), self.decoder.cache
        if self.decoder.steps.replays and 0 < rows - self._live <= self._most_filler:
            filled = np.minimum(np.arange(rows), self._live - 1)
            parents, tokens = parents[filled], tokens[filled]
        if parents.tolist() != list(range(rows)):
            old, self.sequences = self.sequences, cache.fork(self.sequences[parents])
            cache.free(old)
        self.hidden = self.decoder.step(self.sequences, tokens)


class CheckedRows:
    """For a custom op that mixes tokens. If it looks ahead, each token then gets a whole pass."""

    def __init__(
        self, cached: NativeRows, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None
    ) -> None:
        self._model, self._precision = cached.decoder.model, cached.decoder.run.backend.precision
        self._cached: NativeRows | None = cached
        self._texts = [([] if sources is None else [sources[i]], list(ids)) for i, ids in enumerate(prefixes)]

    def candidates(self, count: int) -> Candidates:
        return self._cached.candidates(count) if self._cached else best_candidates(self.logits(), count)

    def logits(self) -> NDArray[np.float32]:
        return (
            self._cached.logits()
            if self._cached
            else np.concatenate([self._whole_pass(*each) for each in self._texts])
        )

    def advance(self, parents: Integers, tokens: Integers) -> None:
        chosen = zip((self._texts[row] for row in parents), tokens.tolist(), strict=True)
        self._texts = [(source, [*ids, token]) for (source, ids), token in chosen]
        try:
            if self._cached:
                self._cached.advance(parents, tokens)
        except LooksAheadError:
            self._cached = None

    def _whole_pass(self, source: list[Tokens], ids: Tokens) -> NDArray[np.float32]:
        model, run = self._model, Run(self._model.device, self._precision)
        memory = [model.encode(run.tokens(source))] if source else []
        return np.asarray(model.logits(ops.pool(model.decode(run.tokens([ids]), *memory), "last")).numpy())
