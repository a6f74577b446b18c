"""From a decoder's last hidden rows to the likeliest next tokens."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from numbaformer.core.tensor import Tensor
from numbaformer.inference.search import Candidates, best_candidates
from numbaformer.kernels.protocol import Buffer

_MOST_ON_DEVICE = 64  # the kernel's work grows with the count; past this, sorting on the host is cheaper


class _Scoring(NamedTuple):
    recording: Any
    hidden: Buffer
    ids: Buffer
    log_probs: Buffer


class Scorer:
    """A repeated pass leaves its rows in the same buffer, so with `record` their scoring is repeated too."""

    def __init__(self, logits: Callable[[Tensor], Tensor], record: Callable[[], Any] | None) -> None:
        self._logits, self._record = logits, record or nullcontext
        self._last: _Scoring | None = None

    def __call__(self, hidden: Tensor, count: int) -> Candidates:
        if count > _MOST_ON_DEVICE:
            return best_candidates(self._logits(hidden).numpy(), count)
        if not self._repeated(hidden, count):
            self._last = None  # its logits go back to the pool first
            self._last = self._score(hidden, count)
        assert self._last is not None
        return Candidates(*map(hidden.run.backend.download, (self._last.ids, self._last.log_probs)))

    def _repeated(self, hidden: Tensor, count: int) -> bool:
        last = self._last
        if last is None or last.hidden is not hidden.data or last.ids.shape[1] != count:
            return False
        if last.recording is None or not last.recording.is_current():
            return False
        last.recording.repeat()
        return True

    def _score(self, hidden: Tensor, count: int) -> _Scoring:
        backend, shape = hidden.run.backend, (hidden.layout.tokens, count)
        ids, log_probs = backend.empty(shape, np.int32), backend.empty(shape, np.float32)
        with self._record() as recording:
            backend.best_candidates(self._logits(hidden).data, ids, log_probs)
        return _Scoring(recording, hidden.data, ids, log_probs)
