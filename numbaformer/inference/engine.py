"""A native model as an engine for the tasks and for search."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.decoding import Separate
from numbaformer.core.layout import Sequences
from numbaformer.core.run import Run
from numbaformer.errors import InputError
from numbaformer.inference import search
from numbaformer.inference.replay import Repeating, is_repeatable
from numbaformer.inference.rows import CheckedRows, NativeRows
from numbaformer.inference.search import Rows, Tokens
from numbaformer.inference.speculative import Guessing, is_worth_guessing
from numbaformer.kernels import get_backend
from numbaformer.models import Classifier, Encoder, LanguageModel, Model, Seq2Seq
from numbaformer.models.encoder import TokenPredictor
from numbaformer.models.own import is_own
from numbaformer.models.sizes import check_search

_RESERVED_STEPS = 256  # a cache starts with room for this many, so it seldom has to move
_CACHE_FEATURES = 1 << 20  # of one step's keys, over all the rows and layers


def generate(
    model: LanguageModel | Seq2Seq,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    max_new_tokens: int,
    end: search.End = None,
    precision: str = "float32",
    **strategy: Any,
) -> list[list[int]]:
    """The ids that follow each prefix, up to a token of `end`. The other options are `search.Strategy`'s."""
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
        if len(batches) > 1 and is_own(self.model):
            get_backend(self.model.device, self.precision).for_each_batch(work, batches)
        else:
            for batch in batches:
                work(batch)

    def _run(self) -> Run:
        run = Run(self.model.device, self.precision)
        if not isinstance(self.model, LanguageModel):
            run.backend = run.backend.for_encoders
        return run

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""
        model, tokens = self.model, self._run().tokens(sequences)
        if isinstance(model, Classifier):
            return model(tokens).numpy()
        if not isinstance(model, LanguageModel | TokenPredictor):
            raise InputError(f"a {type(model).__name__} gives no logits from one text")
        hidden = model.decode(tokens) if isinstance(model, LanguageModel) else model.encode(tokens)
        return model.logits(hidden if chosen is None else ops.select(hidden, chosen)).numpy()

    def embeddings(self, sequences: Sequences) -> NDArray[np.float32]:
        """The encoder's row for each token of the whole batch."""
        if not isinstance(self.model, Encoder | Seq2Seq):
            raise InputError(f"a {type(self.model).__name__} has no encoder, so it gives no vectors")
        return self.model.encode(self._run().tokens(sequences)).numpy()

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
        alone = len(prefixes) == beams == 1
        if alone and isinstance(model, LanguageModel) and is_worth_guessing(model, self.precision):
            return Guessing(model, prefixes[0], steps, reserve)
        memory = None
        if isinstance(model, Seq2Seq) and sources is not None:
            memory = model.encode(Separate(device, self.precision).tokens(sources))
        run = Repeating(device, self.precision, reserve, is_repeatable(model))
        rows = NativeRows(model, run, memory, prefixes)
        return rows if is_own(model) else CheckedRows(rows, prefixes, sources)
