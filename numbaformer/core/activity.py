"""Which op is at work, for a profiler that listens."""

from collections.abc import Callable

listeners: list[Callable[[str, str, bool], None]] = []


def announce(op: str, direction: str, resumes: bool = False) -> None:
    """What happens from now until the next announcement is this op's work. It `resumes` after an inner op."""
    for listener in listeners:
        listener(op, direction, resumes)
