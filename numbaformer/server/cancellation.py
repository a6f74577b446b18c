"""An engine that stops between two passes of the model once its client has left."""

from collections.abc import Callable, Sequence
from typing import Any


class ClientLeftError(Exception):
    """Nobody waits for the result any more."""


class Cancellable:
    """Stands for an engine, or for its rows or its runner. Each use of it first asks `has_left`."""

    def __init__(self, inner: Any, has_left: Callable[[], bool]) -> None:
        self._inner, self._has_left = inner, has_left

    def __getattr__(self, name: str) -> Any:
        if self._has_left():
            raise ClientLeftError
        found = getattr(self._inner, name)
        if name in ("start", "continuous_runner"):  # what these give makes the later passes
            return lambda *arguments: Cancellable(found(*arguments), self._has_left)
        return found

    def for_each_batch(self, work: Callable[[Any, Any], None], batches: Sequence[Any]) -> None:
        def run(engine: Any, batch: Any) -> None:
            work(Cancellable(engine, self._has_left), batch)

        self._inner.for_each_batch(run, batches)
