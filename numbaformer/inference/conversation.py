"""An engine that keeps its last prompt's KV cache, so that a chat's earlier turns are read only once."""

from collections.abc import Sequence

from numbaformer.core.module import Parameter
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.rows import NativeRows
from numbaformer.inference.sampling_parameters import GREEDY, SamplingParameters
from numbaformer.inference.search import Rows, Tokens


class RememberingEngine(NativeEngine):
    """For one text at a time."""

    _last: tuple[NativeRows, list[int], int] | None = None  # the rows, their prompt, and the weights' version

    def start(
        self,
        prefixes: Sequence[Tokens],
        sources: Sequence[Tokens] | None,
        steps: int,
        strategy: SamplingParameters = GREEDY,
    ) -> Rows:
        last, self._last = self._last, None
        if len(prefixes) > 1 or sources is not None or strategy.beams > 1:
            return super().start(prefixes, sources, steps, strategy)
        prompt = list(map(int, prefixes[0]))
        if last and last[2] == Parameter.changes and (known := count_reusable(last[1], prompt)):
            rows = last[0]
            rows.resume(known, prompt[known:])
        else:
            rows = self.prefill(prefixes, None, steps, strategy)
        if not rows.decoder.cache.host_layers:
            self._last = rows, prompt, Parameter.changes
        return self.hasten(rows, prefixes, None, steps, strategy)


def count_reusable(earlier: Sequence[int], prompt: Sequence[int]) -> int:
    """How much of an earlier prompt's KV cache gives just the bits that reading this one afresh would.

    A token that is read by itself takes another attention kernel, which rounds differently. So at least two
    are left to read, and what was written after the earlier prompt is never reused.
    """
    return count_shared(earlier, prompt[:-2]) if len(earlier) > 1 else 0


def count_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
