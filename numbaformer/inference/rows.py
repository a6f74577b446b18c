"""A native model's passes over a batch of rows, and their scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.layout import Integers
from numbaformer.core.tensor import Tensor
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.protocol import Source, Tokens
from numbaformer.inference.replay import DeviceCandidates
from numbaformer.inference.scores import Candidates
from numbaformer.kernels.protocol import Buffer

_LOGITS_AT_ONCE = 1 << 21  # they stay in L3
_FEWEST_ROWS = 512  # each chunk of rows reads the weights again, which fewer would not repay
_PYTHON_WORK = 1 << 23  # multiply-adds that take about half as long as the Python of one block


class NativeScores:
    """The scores after one pass. The model's head runs once, however many requests ask for them."""

    def __init__(self, decoder: Decoder, hidden: Tensor) -> None:
        self._decoder, self._hidden = decoder, hidden
        self._on_device: Buffer | None = None  # the logits
        self._on_host: NDArray[np.float32] | None = None
        self._candidates: dict[int, Candidates] = {}

    def candidates(self, count: int) -> Candidates:
        if count not in self._candidates:
            self._candidates[count] = self._find(count)
        return self._candidates[count]

    def logits(self) -> NDArray[np.float32]:
        if self._on_host is None:
            if self._on_device is None:
                self._on_device = self._decoder.model.logits(self._hidden).data
            self._on_host = self._decoder.run.backend.download(self._on_device)
        return self._on_host

    def _find(self, count: int) -> Candidates:
        decoder, hidden, rows = self._decoder, self._hidden, self._hidden.layout.tokens
        if self._on_device is not None:
            return DeviceCandidates.find(decoder.run.backend, self._on_device, count).download()
        at_once = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // decoder.model.config.vocab_size)
        if rows <= at_once:
            found = decoder.candidates(hidden, count)
            self._on_device = decoder.candidates.latest_logits
            return found
        chunks = -(-rows // at_once)
        chunk_of_row = np.arange(rows) * chunks // rows
        parts = [decoder.candidates(ops.select(hidden, chunk_of_row == i), count) for i in range(chunks)]
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))


class FilledSteps:
    """Decoding steps. When only a few rows leave, filler takes their places, so the graph can be replayed."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, config = decoder, decoder.model.config
        self._most_filler = _PYTHON_WORK // (config.width * (6 * config.width + 2 * config.ffn_width))
        self.rows = 0  # of the latest step, with its filler

    def __call__(self, sequences: Integers, tokens: Integers) -> NativeScores:
        decoder, live = self._decoder, len(sequences)
        missing = self.rows - live
        if not (decoder.steps.replays and 0 < missing <= self._most_filler):
            self.rows = live
            return NativeScores(decoder, decoder.step(sequences, tokens))
        filler = decoder.cache.fork(sequences[-1:].repeat(missing))
        try:
            hidden = decoder.step(np.append(sequences, filler), np.append(tokens, [tokens[-1]] * missing))
        finally:
            decoder.cache.free(filler)
        return NativeScores(decoder, ops.select(hidden, np.arange(self.rows) < live))


class NativeRows:
    """A batch that starts together, as `protocol.Rows`."""

    is_ragged = True

    def __init__(
        self, decoder: Decoder, prefixes: Sequence[Tokens], sources: Sequence[Source] | None
    ) -> None:
        self.decoder, self._steps = decoder, FilledSteps(decoder)
        self._sequences, hidden = decoder.admit(prefixes, sources)
        self._scores = NativeScores(decoder, hidden)

    def candidates(self, count: int) -> Candidates:
        return self._scores.candidates(count)

    def logits(self) -> NDArray[np.float32]:
        return self._scores.logits()

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self._reorder(parents)
        self._scores = self._steps(self._sequences, tokens)

    def extend(self, parents: Integers, chunks: list[list[int]]) -> None:
        self._reorder(parents)
        self._scores = NativeScores(self.decoder, self.decoder.catch_up(self._sequences, chunks))

    def _reorder(self, parents: Integers) -> None:
        cache, old = self.decoder.cache, self._sequences
        if len(parents) != len(old) or np.count_nonzero(parents != np.arange(len(old))):
            self._sequences = cache.fork(old[parents])
            cache.free(old)
