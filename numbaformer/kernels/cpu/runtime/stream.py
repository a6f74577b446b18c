"""Asynchronous launches, as in a GPU's stream: the workers run kernels in order while Python runs ahead.

Python then takes about half as long, too, since no GEMM empties its core's caches between two launches.
A pooled block may be lent again while a waiting kernel has yet to use it. That is safe for a later kernel, so
the one rule is that the host calls `synchronise` before it reads or writes a buffer.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numbaformer.kernels.cpu.runtime.job import address_of
from numbaformer.kernels.cpu.runtime.memory import aligned_zeros, memory_of
from numbaformer.kernels.cpu.runtime.workers import FINISHED, JOIN, NEXT, PITCH, POST, TASKS, WORKERS

_CAPACITY = 256  # launches


class Stream:
    """Plans wait in a chain, which is posted as soon as the workers have finished the one before."""

    def __init__(self, words: int, launch: Callable[[int, int, int], None]) -> None:
        self._plans = aligned_zeros(2 * _CAPACITY * words).view(np.int64)
        self._words, self._address, self._launch = words, address_of(self._plans), launch
        self._table, self.bytes = self._plans.data, self._plans.data.cast("B")
        self._posted, self._waiting, self.end = 0, 0, 0  # words: where each chain starts, and the last ends
        self._kept: list[Any] = []  # the memory that they use

    def next_plan(self) -> int:
        """The offset in `bytes` at which to write it."""
        if self.end == len(self._plans):
            self.synchronise()
        self._plans[self.end + FINISHED : self.end + self._words : PITCH] = 0
        return 8 * self.end

    def add(self, arrays: Iterable[Any]) -> None:
        """The plan that has just been written, which uses these."""
        table, last = self._table, self._waiting - self._words
        self._kept += [memory_of(array) for array in arrays if array is not None]
        self._table[self.end + NEXT] = self._words
        self.end += self._words
        if self._posted == self._waiting or table[last + FINISHED] == table[last + TASKS]:
            self._post()

    def synchronise(self) -> None:
        if self._waiting < self.end:
            self._post()
        self._join()
        self._posted, self._waiting, self.end = 0, 0, 0
        self._kept.clear()

    def _post(self) -> None:
        self._join()
        self._table[self.end - self._words + NEXT] = 0
        self._posted, self._waiting = self._waiting, self.end
        self._launch(self._address + 8 * self._posted, self._table[self._posted + WORKERS], POST)

    def _join(self) -> None:
        if self._posted < self._waiting:
            self._launch(self._address + 8 * self._posted, self._table[self._posted + WORKERS], JOIN)
