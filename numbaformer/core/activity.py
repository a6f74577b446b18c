"""Which op is at work, for a profiler that listens."""

from collections.abc import Callable

listeners: list[Callable[[str, str], None]] = []


def announce(op: str, direction: str) -> None:
    """What happens from now until the next announcement is this op's work."""
    for listener in listeners:
        listener(op, direction)
