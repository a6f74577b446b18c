"""Speculative decoding of one text: the model in int8 guesses a few tokens, and in float32 checks them.

A float32 pass costs one read of the weights, whether it has one row or a few, and int8 reads a quarter as
much. The search is only ever shown float32's scores, so a guess changes how soon they come and nothing else.
"""

import numpy as np

from numbaformer import ops
from numbaformer.core.tensor import Tensor
from numbaformer.kernels import get_backend
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.repeating import Repeating, is_repeatable
from numbaformer.models.scoring import Scorer
from numbaformer.models.sizes import weight_bytes
from numbaformer.search import Candidates, Integers, Tokens

_GUESSES = 4  # for each check
_LEAST_BYTES = 64e6  # of weights. Fewer may stay in the processor's cache, where reading them is cheap
_SPARE = 256  # a sequence's list of rows grows by this much, so that a recorded pass lasts
_GREEDY_COUNT = 2  # of candidates: the best, and one to stand in for an early end. A search for more samples
_PATIENCE = 6  # a right guess adds 1 and a wrong one takes 2, which is about what each saves and wastes


def repays_guessing(model: LanguageModel, precision: str) -> bool:
    quick = getattr(get_backend(model.device, precision), "gains_by_int8", False)
    large = weight_bytes(model.config, model.config.decoder_layers) >= _LEAST_BYTES
    return quick and large and is_repeatable(model)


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
        self._lengths = self._logged + np.arange(count)
        room = max(self._histories.shape[1], (self._logged + count) // _SPARE * _SPARE + _SPARE)
        self._histories = np.tile(np.arange(room, dtype=np.int32), (count, 1))
        return self.step(np.array(ids), model.decode)


class Guessing:
    """The `search.Rows` of one prompt, which will advance fewer than `steps` times."""

    def __init__(self, model: LanguageModel, prompt: Tokens, steps: int, reserve: int) -> None:
        self._model, self._run = model, _Revising(model.device, "float32", reserve, repeatable=True)
        self._hidden = ops.pool(model.decode(self._run.tokens([prompt])), "last")
        self._guess, self._check = (Scorer(model, self._run.record_launches) for _ in range(2))
        self._row = 0  # of `_hidden`: the one that follows the text so far
        self._guesses: list[int] = []  # the tokens that lead to the later rows
        self._found: Candidates | None = None  # of every row
        self._room = min(steps - 1, model.config.max_length - len(prompt))  # tokens that may yet be fed
        self._patience = _PATIENCE

    def candidates(self, count: int, among: Integers | None = None) -> Candidates:
        if count > _GREEDY_COUNT:
            self._patience = 0
        if self._found is None or self._found.ids.shape[1] != count:
            self._found = self._check(self._hidden, count)
        return Candidates(self._found.ids[self._row, None], self._found.log_probs[self._row, None])

    def advance(self, parents: Integers, tokens: Integers) -> None:
        run, model, ids = self._run, self._model, tokens.tolist()
        self._room -= 1
        if self._guesses[:1] == ids:
            self._row, self._guesses, self._patience = self._row + 1, self._guesses[1:], self._patience + 1
            return
        if self._guesses:
            run.rewind(len(self._guesses))
            self._patience -= 2
        for _ in range(min(_GUESSES, self._room) if self._patience > 0 else 0):
            ids.append(int(self._guess(run.feed(model, ids[-1:], "int8"), 1).ids[0, 0]))
        run.rewind(len(ids) - 1)  # float32's keys and values take the place of int8's
        self._hidden = run.feed(model, ids, "float32")
        self._row, self._guesses, self._found = 0, ids[1:], None
