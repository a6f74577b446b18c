"""An engine with a prefix cache, so that a chat's earlier turns are prefilled only once."""

from numbaformer.core.module import Parameter
from numbaformer.inference.continuous import ContinuousRunner
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.prefix_cache import LastPrompt


class PrefixCachingEngine(NativeEngine):
    """For one thread. It keeps its runner, and so its KV cache, for as long as the weights stay the same."""

    _runner: ContinuousRunner | None = None
    _version = 0  # of the weights

    def continuous_runner(self, rows: int, tokens: int) -> ContinuousRunner:
        if self._runner is None or self._version != Parameter.changes:
            self._runner, self._version = super().continuous_runner(rows, tokens), Parameter.changes
            self._runner.prefixes = LastPrompt(self._runner.cache, self.max_length)
        return self._runner
