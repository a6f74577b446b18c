"""Sequences that a native model is writing, as `search.Rows`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.decoding import LooksAheadError
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.inference.replay import Repeating
from numbaformer.inference.scoring import Scorer
from numbaformer.inference.search import Candidates, Integers, Tokens, best_candidates
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.seq2seq import Seq2Seq

_LOGITS_AT_ONCE = 1 << 21  # they stay in L3
_FEWEST_ROWS = 512  # each chunk of rows reads the weights again, which fewer would not repay
_PYTHON_WORK = 1 << 23  # multiply-adds that take about half as long as the Python of one block


class NativeRows:
    def __init__(
        self,
        model: Seq2Seq | LanguageModel,
        run: Repeating,
        memory: Tensor | None,
        prefixes: Sequence[Tokens],
    ) -> None:
        self.model, self.run = model, run
        self.context = () if memory is None else (memory,)
        self.hidden = ops.pool(model.decode(run.tokens(prefixes), *self.context), "last")
        self.live = len(prefixes)  # any further rows of `hidden` are filler
        width, ffn_width = model.config.width, model.config.ffn_width
        self.most_filler = _PYTHON_WORK // (width * (6 * width + 2 * ffn_width)) if run.record_launches else 0
        self.likeliest = Scorer(model.logits, run.record_launches)

    def candidates(self, count: int) -> Candidates:
        most = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // self.model.config.vocab_size)
        if self.hidden.layout.tokens == self.live <= most:
            return self.likeliest(self.hidden, count)
        rows = np.arange(self.live)
        chunks = np.full(self.hidden.layout.tokens, -1)
        chunks[rows] = np.arange(len(rows)) * (total := -(-len(rows) // most)) // len(rows)
        parts = (ops.select(self.hidden, chunks == chunk) for chunk in range(total))
        found = [self.likeliest(part, count) for part in parts]
        return Candidates(*map(np.concatenate, zip(*found, strict=True)))

    def logits(self) -> NDArray[np.float32]:
        return self.model.logits(self.hidden).numpy()[: self.live]

    def advance(self, parents: Integers, tokens: Integers) -> None:
        """When only a few rows leave, copies of the last fill their places, so the pass can be repeated."""
        rows, self.live = self.hidden.layout.tokens, len(parents)
        if 0 < rows - self.live <= self.most_filler:
            filled = np.minimum(np.arange(rows), self.live - 1)
            parents, tokens = parents[filled], tokens[filled]
        self.run.reorder(parents)
        self.hidden = self.run.step(tokens, lambda new: self.model.decode(new, *self.context))


class CheckedRows:
    """For a model with a user's code in it. If an op looks ahead, each token then gets a whole pass."""

    def __init__(
        self, cached: NativeRows, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None
    ) -> None:
        self.model, self.precision = cached.model, cached.run.backend.precision
        self.cached: NativeRows | None = cached
        # For each row, the arguments of the model's call: any source, and the text so far.
        self.texts = [
            [*([] if sources is None else [sources[i]]), list(ids)] for i, ids in enumerate(prefixes)
        ]

    def candidates(self, count: int) -> Candidates:
        if self.cached:
            return self.cached.candidates(count)
        return best_candidates(self.logits(), count)

    def logits(self) -> NDArray[np.float32]:
        return (
            self.cached.logits() if self.cached else np.concatenate(list(map(self._whole_pass, self.texts)))
        )

    def advance(self, parents: Integers, tokens: Integers) -> None:
        chosen = zip((self.texts[row] for row in parents), tokens.tolist(), strict=True)
        self.texts = [[*texts[:-1], [*texts[-1], token]] for texts, token in chosen]
        try:
            if self.cached:
                self.cached.advance(parents, tokens)
        except LooksAheadError:
            self.cached = None

    def _whole_pass(self, texts: list[Tokens]) -> NDArray[np.float32]:
        model, run = self.model, Run(self.model.device, self.precision)
        memory = [model.encode(run.tokens(texts[:1]))] if isinstance(model, Seq2Seq) else []
        return model.logits(ops.pool(model.decode(run.tokens(texts[-1:]), *memory), "last")).numpy()
