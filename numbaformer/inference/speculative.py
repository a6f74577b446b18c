"""Speculative decoding of one text: a few tokens are guessed cheaply, and then checked together.

A product costs one read of its weights, whether it has one row or a few. The search is only ever shown the
checked scores, so a guess changes how soon they come and nothing else.
"""

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.tensor import Tensor
from numbaformer.inference.replay import Repeating, is_repeatable
from numbaformer.inference.scoring import Scorer
from numbaformer.inference.search import Candidates, Integers, Tokens
from numbaformer.kernels import get_backend
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.sizes import weight_bytes

_LEAST_BYTES = 64e6  # of weights. Fewer may stay in the processor's cache, where reading them is cheap
_GUESSES = 4  # for each check
_WASTE = 2  # a wrong guess loses about what this many right ones gain
_SPARE = 256  # a sequence's list of rows grows by this much, so that a recorded pass lasts
_GREEDY_COUNT = 2  # of candidates: the best, and one to stand in for an early end. A search for more samples
_PATIENCE = 3  # wrong guesses that are forgiven at the start


class _Revising(Repeating):
    """One sequence, whose tokens lie in the cache's log in order."""

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""
        self._logged -= count

    def feed(self, model: LanguageModel, ids: list[int], precision: str) -> Tensor:
        """The hidden row after each of these further tokens.

        Each ends a sequence of its own, and so meets the same sums as in a pass by itself.
        """
        self.backend, count = get_backend(self.backend.device, precision), len(ids)
        self._lengths = np.arange(self._logged, self._logged + count)
        room = max(self._histories.shape[1], (self._logged + count) // _SPARE * _SPARE + _SPARE)
        if self._histories.shape != (count, room):
            self._histories = np.tile(np.arange(room, dtype=np.int32), (count, 1))
        return self.step(np.array(ids), model.decode)


class Guessing:
    """The `search.Rows` of one prompt, which will advance fewer than `steps` times.

    The model in int8, which reads a quarter as much, guesses; one float32 pass checks.
    """

    def __init__(self, model: LanguageModel, prompt: Tokens, steps: int, reserve: int) -> None:
        self._model, self._run = model, _Revising(model.device, "float32", reserve, repeatable=True)
        self._hidden = ops.pool(model.decode(self._run.tokens([prompt])), "last")
        self._check = Scorer(model.logits, self._run.record_launches)
        self._guesser = Scorer(model.logits, self._run.record_launches)
        self._row = 0  # of `_hidden`: the one that follows the text so far
        self._guessed: list[int] = []  # the tokens that lead to the later rows
        self._found: Candidates | None = None  # of every row
        self._room = min(steps - 1, model.config.max_length - len(prompt))  # tokens that may yet be fed
        self._patience = _PATIENCE * _WASTE

    def candidates(self, count: int) -> Candidates:
        if count > _GREEDY_COUNT:
            self._patience = 0
        if self._found is None or self._found.ids.shape[1] != count:
            self._found = self._check(self._hidden, count)
        return Candidates(self._found.ids[self._row, None], self._found.log_probs[self._row, None])

    def logits(self) -> NDArray[np.float32]:
        self._patience = 0
        return self._model.logits(self._hidden).numpy()[self._row, None]

    def advance(self, parents: Integers, tokens: Integers) -> None:
        ids = tokens.tolist()
        self._room -= 1
        if self._guessed[:1] == ids:
            self._row, self._guessed, self._patience = self._row + 1, self._guessed[1:], self._patience + 1
            return
        if self._guessed:
            self._run.rewind(len(self._guessed))
            self._patience -= _WASTE
        self._hidden = self._run_ahead(ids, min(_GUESSES, self._room) if self._patience > 0 else 0)
        self._row, self._guessed, self._found = 0, ids[1:], None

    def _run_ahead(self, ids: list[int], count: int) -> Tensor:
        """Append `count` guesses to the one token of `ids`. Gives the true hidden row after each token."""
        for _ in range(count):
            hidden = self._run.feed(self._model, ids[-1:], "int8")
            ids.append(int(self._guesser(hidden, 1).ids[0, 0]))
        self._run.rewind(count)  # float32's keys and values take the place of int8's
        return self._run.feed(self._model, ids, "float32")


def is_worth_guessing(model: LanguageModel, precision: str) -> bool:
    large = weight_bytes(model.config, model.config.decoder_layers) >= _LEAST_BYTES
    return (
        large and precision == "float32" and get_backend(model.device).has_quick_int8 and is_repeatable(model)
    )
