"""Telling the user that kernels are being compiled, but never in the middle of a streamed answer."""

import sys
from collections.abc import Iterator
from functools import cache

_streams: set[object] = set()  # those that have given their first piece, and not yet their last


def uninterrupted(pieces: Iterator[str]) -> Iterator[str]:
    """The same pieces. Some kernels are first needed after a few tokens, and those compile in silence."""
    stream = object()
    try:
        for piece in pieces:
            _streams.add(stream)
            yield piece
    finally:
        _streams.discard(stream)
        if hasattr(pieces, "close"):
            pieces.close()


def announce(message: str) -> None:
    """Print a message on stderr, once in a process."""
    if not _streams:
        _print_once(message)


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr)
