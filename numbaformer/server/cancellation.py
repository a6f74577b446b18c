"""An engine that stops between two passes of the model once its client has left."""

from collections.abc import Callable, Sequence
from typing import Any


class ClientLeftError(Exception):
    """Nobody waits for the result any more."""


class Cancellable:
    """Stands for an engine, or for the rows that one is writing. Each use of it first asks `has_left`."""

    def __init__(self, inner: Any, has_left: Callable[[], bool]) -> None:
        self._inner, self._has_left = inner, has_left

    def __getattr__(self, name: str) -> Any:
        if self._has_left():
            raise ClientLeftError
        return getattr(self._inner, name)

    def start(self, *args: Any, **options: Any) -> "Cancellable":
        if self._has_left():
            raise ClientLeftError
        return Cancellable(self._inner.start(*args, **options), self._has_left)

    def for_each_batch(self, work: Callable[[Any, Any], None], batches: Sequence[Any]) -> None:
        def run(engine: Any, batch: Any) -> None:
            work(Cancellable(engine, self._has_left), batch)

        self._inner.for_each_batch(run, batches)
