"""Decoding without Python between the kernels.

From one token to the next, a pass of the model makes the same launches on the same buffers. Only indices
differ: the ids, the positions, and the cache's rows. So a pass is recorded, and repeated with new indices.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from numbaformer import ops
from numbaformer.core.decoding import Decoding
from numbaformer.core.tensor import Tensor, Tokens
from numbaformer.kernels.protocol import Buffer

_REPEATABLE = {  # these do all their work in kernels, and read no indices but the run's
    inspect.unwrap(op)
    for op in (
        *(ops.embed, ops.rotate, ops.self_attention, ops.cross_attention, ops.layer_norm, ops.rms_norm),
        *(ops.linear, ops.feed_forward, ops.swiglu, ops.activate, ops.add, ops.dropout),
    )
}


class _Pass(NamedTuple):
    recording: Any
    tokens: Tokens
    indices: list[Buffer]
    result: Tensor


class Repeating(Decoding):
    """On a back end that cannot record, or with any other op, every pass is made afresh."""

    _repeatable = True  # until a recorded pass shows otherwise
    _recording = False
    _pass: _Pass | None = None
    _steady = False  # whether the sequences have kept their places since the last pass

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._repeatable &= function in _REPEATABLE or not self._recording
        return super().apply(function, args, kwargs)

    def reorder(self, rows: Any) -> None:
        count = len(self._origins)
        super().reorder(rows)
        self._steady = len(rows) == count and all(row == place for place, row in enumerate(rows))

    def step(self, tokens: Tokens, forward: Callable[[Tokens], Tensor]) -> Tensor:
        """`forward(tokens)`, for one new token a sequence. The next step may overwrite the result."""
        positions, last = tokens.layout.positions.values, self._pass
        indices = [tokens.indices.values, positions, self._new_rows, self._key_rows, self._spans.bounds]
        if (
            last
            and self._steady
            and not self._moving
            and self._key_rows.shape == last.indices[3].shape
            and tokens.passes_checks_of(last.tokens)
            and last.recording.repeat(zip(last.indices, indices, strict=True))
        ):
            self._calls = len(self._states)
            return last.result
        self._pass, record = None, getattr(self.backend, "record", None)
        if record is None or self._moving or not (self._steady and self._repeatable):
            return forward(tokens)
        with record() as recording:
            self._recording = True
            result = forward(tokens)
            self._recording = False
        if self._repeatable:
            self._pass = _Pass(recording, tokens, indices, result)
        return result
