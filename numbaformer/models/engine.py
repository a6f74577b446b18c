"""A native model as an engine for the tasks and for search."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops, search
from numbaformer.core.layout import Sequences
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.kernels import get_backend
from numbaformer.models import Classifier, Encoder, LanguageModel, Model, Seq2Seq
from numbaformer.models.encoder import TokenPredictor
from numbaformer.models.own import is_own
from numbaformer.models.repeating import Repeating, is_repeatable
from numbaformer.models.sizes import check_search
from numbaformer.search import Candidates, Integers, Rows, Tokens, best_candidates

_RESERVED_STEPS = 256  # a cache starts with room for this many, so it seldom has to move
_LOGITS_AT_ONCE = 1 << 21  # they stay in L3
_FEWEST_ROWS = 256  # each chunk of rows reads the weights again, which fewer would not repay
_CACHE_FEATURES = 1 << 20  # of one step's keys, over all the rows and layers
_MOST_ON_DEVICE = 64  # the kernel's work grows with the count; past this, sorting on the host is cheaper


def generate(
    model: LanguageModel | Seq2Seq,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    max_new_tokens: int,
    end: int | None = None,
    precision: str = "float32",
    **strategy: Any,
) -> list[list[int]]:
    """The ids that follow each prefix, up to the token `end`. The other options are `search.Strategy`'s."""
    engine, how = NativeEngine(model, precision), search.Strategy(**strategy)
    how.checked_limit(max_new_tokens)
    found = search.generate(engine, prefixes, sources, limits=max_new_tokens, end=end, strategy=how)
    return [hypothesis.tokens for hypothesis in found]


class NativeEngine:
    """Runs a model on the device where it is."""

    def __init__(self, model: Model, precision: str = "float32") -> None:
        self.model, self.precision = model, precision

    @property
    def vocab_size(self) -> int:
        return self.model.config.vocab_size

    @property
    def max_length(self) -> int:
        return self.model.config.max_length

    @property
    def rows_at_once(self) -> int:
        """A small model decodes many rows together, or its steps would be mostly Python."""
        config = self.model.config
        return max(512, min(1024, _CACHE_FEATURES // max(1, config.decoder_layers * config.key_width)))

    def each(self, work: Callable[[Any], None], batches: Sequence[Any]) -> None:
        apart = getattr(get_backend(self.model.device, self.precision), "each_apart", None)
        if apart and len(batches) > 1 and is_own(self.model):
            apart(work, batches)
        else:
            for batch in batches:
                work(batch)

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""
        model, tokens = self.model, Run(self.model.device, self.precision).tokens(sequences)
        if isinstance(model, Classifier):
            return model(tokens).numpy()
        if not isinstance(model, LanguageModel | TokenPredictor):
            raise InputError(f"a {type(model).__name__} gives no logits from one text")
        hidden = model.decode(tokens) if isinstance(model, LanguageModel) else model.encode(tokens)
        return model.logits(hidden if chosen is None else ops.select(hidden, chosen)).numpy()

    def vectors(self, sequences: Sequences) -> NDArray[np.float32]:
        """The encoder's row for each token of the whole batch."""
        if not isinstance(self.model, Encoder | Seq2Seq):
            raise InputError(f"a {type(self.model).__name__} has no encoder, so it gives no vectors")
        return self.model.encode(Run(self.model.device, self.precision).tokens(sequences)).numpy()

    def start(
        self, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None, steps: int, beams: int = 1
    ) -> Rows:
        model, device = self.model, self.model.device
        if not isinstance(model, Seq2Seq | LanguageModel):
            raise InputError(f"a {type(model).__name__} does not write text")
        if isinstance(model, Seq2Seq) != (sources is not None):
            raise InputError("a Seq2Seq needs sources, and a LanguageModel takes none")
        reserve = sum(map(len, prefixes)) + len(prefixes) * beams * min(steps, _RESERVED_STEPS)
        if device == "cpu":
            check_search(model.config, len(prefixes) * beams, reserve)
        memory = None
        if isinstance(model, Seq2Seq) and sources is not None:
            memory = model.encode(Run(device, self.precision).tokens(sources))
        return _Rows(
            model, Repeating(device, self.precision, reserve, is_repeatable(model)), memory, prefixes
        )


class _Rows:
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

    def candidates(self, count: int) -> Candidates:
        rows = self.hidden.layout.tokens
        most = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // self.model.config.vocab_size)
        if rows <= most:
            return self._best(self.hidden, count)
        chunks = np.arange(rows) * (total := -(-rows // most)) // rows
        found = [self._best(ops.select(self.hidden, chunks == chunk), count) for chunk in range(total)]
        return Candidates(*map(np.concatenate, zip(*found, strict=True)))

    def _best(self, hidden: Tensor, count: int) -> Candidates:
        logits, backend = self.model.logits(hidden), self.run.backend
        if count > _MOST_ON_DEVICE:
            return best_candidates(logits.numpy(), count)
        shape = (logits.data.shape[0], count)
        ids, log_probs = backend.empty(shape, np.int32), backend.empty(shape, np.float32)
        backend.best_candidates(logits.data, ids, log_probs)
        return Candidates(backend.download(ids), backend.download(log_probs))

    def advance(self, parents: Integers, tokens: Integers) -> None:
        self.run.reorder(parents)
        new = self.run.packed_tokens(tokens, np.ones_like(tokens))
        self.hidden = self.run.step(new, lambda new: self.model.decode(new, *self.context))
