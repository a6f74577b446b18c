"""A native model as an engine for the tasks and for search."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbaformer import ops
from numbaformer.core.kv_cache import KVCache
from numbaformer.core.layout import Sequences
from numbaformer.core.roles import Decodes, Encodes, Predicts, Translates
from numbaformer.core.run import Run
from numbaformer.core.tensor import Tensor
from numbaformer.errors import InputError
from numbaformer.inference import search
from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.encoder_replay import ReplayedEncoder
from numbaformer.inference.protocol import Source, Tokens
from numbaformer.inference.rows import NativeRows
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scope import Scope
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.models.sizes import check_search, inference_token_bytes

_MOST_SCALE = 8
_CACHE_FEATURES = 1 << 20  # of one step's keys, over all the rows and layers


def generate(
    model: Model,
    prefixes: Sequence[Tokens],
    sources: Sequence[Tokens] | None = None,
    *,
    max_new_tokens: int,
    end: search.End = None,
    precision: str = "float32",
    **options: Any,
) -> list[list[int]]:
    """The ids that follow each prefix, up to a token of `end`. `options` are `SamplingParameters`."""
    engine, sampling = NativeEngine(model, precision), SamplingParameters(**options)
    sampling.checked_limit(max_new_tokens)
    found = search.generate(engine, prefixes, sources, limits=max_new_tokens, end=end, sampling=sampling)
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

    def batch_scale(self, tokens: int) -> int:
        """A GPU takes larger batches, which share the cost of launches, in half of its free memory."""
        room = get_backend(self.model.device, self.precision).spare_memory() // 2
        return max(1, min(_MOST_SCALE, room // (tokens * inference_token_bytes(self.model.config))))

    def for_each_batch(self, work: Callable[[search.Engine, Any], None], batches: Sequence[Any]) -> None:
        """Later batches get replicas of the model, in case one of its modules keeps anything on itself."""

        def run(index: int) -> None:
            work(NativeEngine(self.model.replica(), self.precision) if index else self, batches[index])

        get_backend(self.model.device, self.precision).for_each_batch(run, range(len(batches)))

    def logits(self, sequences: Sequences, chosen: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        """A classifier's row for each sequence, or a row for each `chosen` token of the whole batch."""
        model: Any = self.model
        if not isinstance(model, Predicts) or isinstance(model, Translates):
            raise InputError(f"a {type(model).__name__} gives no logits from one text")
        hidden = self._hidden(sequences, is_causal=isinstance(model, Decodes))
        return model.logits(hidden if chosen is None else ops.select(hidden, chosen)).numpy()

    def logits_in_scope(self, sequences: Sequences, scope: Scope) -> NDArray[np.float32]:
        """A classifier's row for each sequence, and in one more column how far in its scope that is."""
        model: Any = self.model
        features = model.features(self._hidden(sequences, is_causal=False))
        return np.column_stack([model.head(features).numpy(), scope.of(features.numpy())])

    def embeddings(self, sequences: Sequences) -> NDArray[np.float32]:
        """The encoder's row for each token of the whole batch."""
        if not isinstance(self.model, Encodes):
            raise InputError(f"a {type(self.model).__name__} has no encoder, so it gives no vectors")
        return self._hidden(sequences, is_causal=False).numpy()

    def start(
        self, prefixes: Sequence[Tokens], sources: Sequence[Source] | None, steps: int, beams: int = 1
    ) -> NativeRows:
        rows = len(prefixes) * beams
        tokens = sum(map(len, prefixes)) + rows * min(steps, search.USUAL_ANSWER)
        return NativeRows(self._decoder(rows, tokens), prefixes, sources)

    def continuous_runner(self, rows: int, tokens: int) -> ContinuousRunner:
        """For a language model. Its KV cache starts with room for this many tokens."""
        # A lone row may draft, and a rejected draft's slots are not free at once.
        return ContinuousRunner(self._decoder(rows, tokens + search.USUAL_ANSWER if rows == 1 else tokens))

    def _decoder(self, rows: int, tokens: int) -> Decoder:
        if self.model.device == "cpu":
            check_search(self.model.config, rows, tokens)
        return Decoder(self.model, self.precision, KVCache(tokens))

    @cached_property
    def _replayed(self) -> ReplayedEncoder:
        return ReplayedEncoder()

    def _hidden(self, sequences: Sequences, is_causal: bool) -> Tensor:
        model: Any = self.model
        run = Run(model.device, self.precision, for_encoder=not is_causal)
        if not is_causal and (replayed := self._replayed(model, run, sequences)) is not None:
            return replayed
        inputs = run.inputs(sequences)
        with run.backend.asynchronous():
            hidden: Tensor = model.decode(inputs) if is_causal else model.encode(inputs)
        return hidden
