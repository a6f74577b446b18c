"""A native model as an engine for the tasks and for search."""

from collections.abc import Callable, Sequence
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
from numbaformer.inference import search, speculative
from numbaformer.inference.decoder import Decoder
from numbaformer.inference.rows import CheckedRows, NativeRows
from numbaformer.inference.search import Rows, Tokens
from numbaformer.inference.strategy import GREEDY, Strategy
from numbaformer.kernels import get_backend
from numbaformer.models import Model
from numbaformer.models.sizes import check_search, inference_token_bytes

_RESERVED_STEPS = 256  # a cache starts with room for this many, so it seldom has to move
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
    **strategy: Any,
) -> list[list[int]]:
    """The ids that follow each prefix, up to a token of `end`. The other options are `search.Strategy`'s."""
    engine, how = NativeEngine(model, precision), Strategy(**strategy)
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

    def embeddings(self, sequences: Sequences) -> NDArray[np.float32]:
        """The encoder's row for each token of the whole batch."""
        if not isinstance(self.model, Encodes):
            raise InputError(f"a {type(self.model).__name__} has no encoder, so it gives no vectors")
        return self._hidden(sequences, is_causal=False).numpy()

    def start(
        self,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: Strategy = GREEDY,
    ) -> Rows:
        return self.hasten(
            self.prefill(prefixes, sources, steps, strategy), prefixes, sources, steps, strategy
        )

    def prefill(
        self, prefixes: Sequence[Tokens], sources: Sequence[Tokens] | None, steps: int, strategy: Strategy
    ) -> NativeRows:
        model, count = self.model, len(prefixes) * strategy.beams
        # A rejected draft's slots are not free at once.
        slots_a_step = 2 if self._drafts(prefixes, sources, strategy) else count
        reserve = sum(map(len, prefixes)) + slots_a_step * min(steps, _RESERVED_STEPS)
        if model.device == "cpu":
            check_search(model.config, count, reserve)
        return NativeRows(Decoder(model, self.precision, KVCache(reserve)), prefixes, sources)

    def hasten(
        self,
        rows: NativeRows,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: Strategy,
    ) -> Rows:
        """The quickest way to go on from there that is sure to be right."""
        if rows.decoder.cache.host_layers:
            return CheckedRows(rows, prefixes, sources)
        if self._drafts(prefixes, sources, strategy):
            room = min(steps - 1, self.max_length - len(prefixes[0]))
            drafter = (
                speculative.Int8Drafter(rows)
                if self.precision == "float32"
                else speculative.LookupDrafter(self.precision)
            )
            return speculative.SpeculativeRows(rows, prefixes[0], drafter, room)
        return rows

    def _hidden(self, sequences: Sequences, is_causal: bool) -> Tensor:
        model: Any = self.model
        run = Run(model.device, self.precision, for_encoder=not is_causal)
        inputs = run.inputs(sequences)
        with run.backend.asynchronous():
            hidden: Tensor = model.decode(inputs) if is_causal else model.encode(inputs)
        return hidden

    def _drafts(self, prefixes: Sequence[Tokens], sources: object, strategy: Strategy) -> bool:
        if len(prefixes) > 1 or sources is not None or not strategy.may_speculate:
            return False
        if not get_backend(self.model.device).has_quick_int8:
            return False
        return sum(each.size for each in self.model.parameters().values()) >= speculative.LEAST_WEIGHTS
