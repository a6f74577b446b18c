"""Decoding, a step at a time, of sequences that may join and leave between steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numbaformer import ops
from numbaformer.core.decoding import Decoding, Separate
from numbaformer.core.kv_cache import Appended, KVCache
from numbaformer.core.layout import Integers, Sequences, pack, ranges
from numbaformer.core.roles import Decodes, Translates
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.errors import InputError
from numbaformer.inference.protocol import EncoderOutput
from numbaformer.inference.replay import ReplayedScoring, ReplayedSteps

_NEEDS_SOURCES = "a Seq2Seq needs sources, and a LanguageModel takes none"
_MOST_REPLAYED = 8  # tokens. Up to here each size of pass keeps a graph, since the sizes come in any order


class Decoder:
    """A model with its KV cache. The caller chooses the tokens, and which sequences each step takes.

    Each method gives a hidden row for each sequence, which `model.logits` takes. The next may overwrite it.
    """

    def __init__(self, model: Any, precision: str = "float32", cache: KVCache | None = None) -> None:
        self.model = model
        if not isinstance(model, Decodes):
            raise InputError(f"a {type(model).__name__} does not write text")
        self.run = Decoding(self.model.device, precision, cache)
        self.cache, self.steps = self.run.cache, ReplayedSteps(self.run)
        self._steps_by_size = defaultdict[int, ReplayedSteps](partial(ReplayedSteps, self.run))
        self.candidates = ReplayedScoring(model.logits)
        self._translates = isinstance(model, Translates)
        self._memory: tuple[Tensor, ...] = ()

    def admit(self, prompts: Sequences, sources: Sequence[Any] | None = None) -> tuple[Integers, Tensor]:
        """Prefill the first tokens of new sequences. Also gives their numbers in the cache."""
        if self._translates != (sources is not None):
            raise InputError(_NEEDS_SOURCES)
        earlier = self._memory
        if sources is not None:
            self._memory = (self._encoded(sources),)
        sequences = self.cache.admit(len(prompts))
        try:
            return sequences, self._prefill(sequences, prompts, has_new_memory=True)
        except BaseException:
            self._memory = earlier
            self.cache.free(sequences)
            raise

    def extend(self, sequences: ArrayLike, tokens: Sequences) -> Tensor:
        """Prefill a list of further tokens for each sequence, such as the next part of a long prompt."""
        return self._prefill(sequences, tokens, has_new_memory=False)

    def step(self, sequences: ArrayLike, ids: ArrayLike) -> Tensor:
        """Decode one further token for each sequence."""
        tokens = np.asarray(ids)
        if tokens.dtype.kind not in "iu" or tokens.shape != np.shape(sequences) or not tokens.size:
            raise InputError(
                f"a step takes one or more sequences and an id for each, not {sequences!r} and {ids!r}"
            )
        with self._undone_on_error(self.cache.append(sequences)) as new:
            return self.steps(new, tokens, self._forward)

    def verify(self, sequence: Integers, ids: Integers) -> Tensor:
        """Feed further tokens of one sequence, and give a row after each, with the bits that `step` would."""
        return self.steps(_one_by_one(self.cache.append(sequence, np.array([len(ids)]))), ids, self._forward)

    def catch_up(self, sequences: Integers, tokens: Sequences) -> Tensor:
        """`extend`, for a few tokens of each sequence. It gives the bits that a `step` for each would."""
        if self.cache.is_recurrent or self.cache.host_layers:  # then only a prefill keeps tokens in order
            return self.extend(sequences, tokens)
        ids, counts = pack(tokens)
        steps = self._steps_by_size[min(len(ids), _MOST_REPLAYED + 1)]
        with self._undone_on_error(self.cache.append(sequences, counts)) as new:
            hidden = steps(_one_by_one(new), ids, self._forward)
        is_last = np.zeros(len(ids), bool)
        is_last[counts.cumsum() - 1] = True
        return ops.select(hidden, is_last)

    def _encoded(self, sources: Sequence[Any]) -> Tensor:
        run = Separate(self.run.backend.device, self.run.backend.precision)
        if len(sources) and isinstance(sources[0], EncoderOutput):
            return run.tensor([source.rows for source in sources])
        memory: Tensor = self.model.encode(run.inputs(sources))
        return memory

    def _prefill(self, sequences: ArrayLike, tokens: Sequences, has_new_memory: bool) -> Tensor:
        if self._translates and not self._memory:
            raise InputError(_NEEDS_SOURCES)
        ids, counts = pack(tokens)
        if not counts.all():
            raise InputError("each sequence needs at least one new token")
        with (
            self._undone_on_error(self.cache.append(sequences, counts)) as new,
            self.run.backend.asynchronous(),
        ):
            is_first = has_new_memory if self._translates else not new.past.any()
            return ops.pool(self._forward(Tokens(self.run, self.run.begin(new, is_first), ids)), "last")

    def _forward(self, tokens: Tokens) -> Tensor:
        hidden: Tensor = self.model.decode(tokens, *self._memory)
        return hidden

    @contextmanager
    def _undone_on_error(self, new: Appended) -> Iterator[Appended]:
        try:
            yield new
        except BaseException:
            self.cache.truncate(new.sequences, new.past)
            raise


def _one_by_one(new: Appended) -> Appended:
    """Each new token as a row of its own, which attends to the tokens before it through the KV cache."""
    sequences = new.sequences.repeat(new.counts)
    return Appended(sequences, ranges(new.past, new.counts), np.ones_like(sequences), new.slots)
