"""Runners make the passes of the model that a scheduler asks for."""

from typing import Protocol

import numpy as np

from numbaformer.core.layout import Integers
from numbaformer.inference.protocol import Engine, Rows
from numbaformer.inference.request import Request
from numbaformer.inference.scores import Scores


class Runner(Protocol):
    """Row i of a pass's scores belongs to the ith request that it was given."""

    is_continuous: bool  # whether requests may join a batch that is under way
    vocab_size: int
    max_length: int

    def add(self, requests: list[Request]) -> None:
        """Set each one's `sequence`, and how much of it is `prefilled` already."""

    def prefill(self, requests: list[Request], chunks: list[list[int]]) -> Scores:
        """Feed each request its next chunk, which `prefilled` counts already."""

    def decode(self, requests: list[Request]) -> Scores:
        """Feed every running request its `unread` tokens, or at least the first of them."""

    def free(self, requests: list[Request]) -> None:
        """They have left. Some may never have been added."""


class BatchRunner:
    """For any engine, such as an ONNX export or a translator. A batch starts together, and only thins out."""

    is_continuous = False

    def __init__(self, engine: Engine) -> None:
        self._engine, self.vocab_size, self.max_length = engine, engine.vocab_size, engine.max_length
        self._rows: Rows | None = None
        self._live = 0  # requests
        self._row_count = 0  # in the latest pass

    def add(self, requests: list[Request]) -> None:
        self._live = self._row_count = len(requests)
        for row, request in enumerate(requests):
            request.sequence, request.prefilled = row, 0

    def prefill(self, requests: list[Request], chunks: list[list[int]]) -> Scores:
        self._rows = start_batch(self._engine, requests, chunks)
        return self._rows

    def decode(self, requests: list[Request]) -> Scores:
        assert self._rows is not None
        parents = np.arange(len(requests))
        if len(requests) < self._row_count:  # some have left, so the later ones move up
            parents = np.array([request.sequence for request in requests])
            self._row_count = len(requests)
            for row, request in enumerate(requests):
                request.sequence = row
        counts = {request.unread for request in requests}
        if counts == {1}:
            self._rows.advance(parents, take_latest(requests))
        else:
            most = max(counts) if self._rows.is_ragged else min(counts)
            self._rows.extend(parents, [request.take_unread(most) for request in requests])
        return self._rows

    def free(self, requests: list[Request]) -> None:
        self._live -= sum(request.sequence >= 0 for request in requests)
        if not self._live:
            self._rows = None


def take_latest(requests: list[Request]) -> Integers:
    """The one token of each that is unread."""
    for request in requests:
        request.unread = 0
    return np.fromiter([request.tokens[-1] for request in requests], np.int64, len(requests))


def start_batch(engine: Engine, requests: list[Request], contexts: list[list[int]], beams: int = 1) -> Rows:
    """Prefill a row for each request."""
    sources = [request.source for request in requests if request.source is not None]
    return engine.start(contexts, sources or None, max(request.limit for request in requests), beams)
