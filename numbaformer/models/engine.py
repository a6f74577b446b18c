"""A native model as search's `Engine`."""

from collections.abc import Sequence

import numpy as np

from numbaformer import ops
from numbaformer.core.decoding import Decoding
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.models.language_model import LanguageModel
from numbaformer.models.seq2seq import Seq2Seq
from numbaformer.search import Candidates, Integers, Rows, Tokens, best_candidates

_MOST_ON_DEVICE = 64  # the kernel's work grows with the count; past this, sorting on the host is cheaper


class NativeEngine:
    """Runs a model with a key-value cache, on the device where the model is."""

    def __init__(self, model: Seq2Seq | LanguageModel, precision: str = "float32") -> None:
        self.model, self.precision = model, precision

    @property
    def vocab_size(self) -> int:
        return self.model.config.vocab_size

    def start(self, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None, steps: int) -> Rows:
        model, device = self.model, self.model.device
        if isinstance(model, Seq2Seq) != (sources is not None):
            raise InputError("a Seq2Seq needs sources, and a LanguageModel takes none")
        memory = None
        if isinstance(model, Seq2Seq) and sources is not None:
            memory = model.encode(Run(device, self.precision).tokens(sources))
        return _Rows(model, Decoding(device, self.precision), memory, prefixes)


class _Rows:
    def __init__(
        self, model: Seq2Seq | LanguageModel, run: Decoding, memory: Tensor | None, prefixes: Sequence[Tokens]
    ) -> None:
        self.model, self.run = model, run
        self.context = () if memory is None else (memory,)
        self.hidden = ops.pool(model.decode(run.tokens(prefixes), *self.context), "last")

    def candidates(self, count: int) -> Candidates:
        logits, backend = self.model.logits(self.hidden), self.run.backend
        if count > _MOST_ON_DEVICE:
            return best_candidates(logits.numpy(), count)
        shape = (logits.data.shape[0], count)
        ids, log_probs = backend.empty(shape, np.int32), backend.empty(shape, np.float32)
        backend.best_candidates(logits.data, ids, log_probs)
        return Candidates(backend.download(ids), backend.download(log_probs))

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self.run.reorder(parents)
        self.hidden = self.model.decode(self.run.packed_tokens(tokens, np.ones_like(tokens)), *self.context)
