"""Aligned memory, and arrays that give their block back to the pool when their last view dies."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from numbaformer.forks import hold_during_fork
from numbaformer.kernels.cpu.runtime.job import address_of
from numbaformer.kernels.pool import GIVE_BACK, Pool

_ALIGNMENT = 64  # a cache line, and the widest vector
_MAPPED = 1 << 18, 1 << 25  # bytes. The C library maps larger blocks itself
_HUGE_FROM = 1 << 22  # as NumPy has it
_FLOAT32 = np.dtype(np.float32)


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -address_of(raw) % _ALIGNMENT
    return raw[start : start + size]


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """The array, or a copy if it does not lie in one piece from the start of a cache line."""
    if array.flags.c_contiguous and address_of(array) % _ALIGNMENT == 0:
        return array
    copy = _aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _block(size: int) -> NDArray[np.uint8]:
    """One that the pool may discard. The C heap would keep its memory, but a mapping is given back."""
    if not _MAPPED[0] <= size < _MAPPED[1]:
        return _aligned_bytes(size)
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= _HUGE_FROM:
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def aligned_zeros(size: int) -> NDArray[np.float32]:
    """Flat float32 memory from outside the pool."""
    return _aligned_bytes(4 * size).view(np.float32)


class _Loan(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The `base` of a pooled array, which NumPy keeps alive for as long as any view exists.

    It is a window on the block's address, of no particular length: NumPy takes nothing else as quickly.
    """

    __slots__ = ("block", "give_back")
    __del__ = GIVE_BACK


class GraphPool(Pool[NDArray[np.uint8]]):
    """For graphs that never run at once. Its blocks are powers of two, so graphs of many sizes share them."""

    def __init__(self) -> None:
        super().__init__(_block)

    def take(self, size: int) -> tuple[NDArray[np.uint8], list[NDArray[np.uint8]]]:
        return super().take(1 << (size - 1).bit_length())


POOL = Pool(_block)


class _Borrower(threading.local):
    pool = POOL


_borrower = _Borrower()
_lock = threading.Lock()
hold_during_fork(_lock)


def empty(shape: tuple[int, ...], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """An unwritten array from the pool: float32, unless another type is named."""
    kind = _FLOAT32 if dtype is None else np.dtype(dtype)
    with _lock:
        block, shelf = _borrower.pool.take(int(math.prod(shape)) * kind.itemsize)
    loan = _Loan.from_address(address_of(block))
    loan.block = block
    loan.give_back = partial(shelf.append, block)
    return np.ndarray(shape, kind, loan)


@contextmanager
def borrowing_from(pool: GraphPool) -> Iterator[None]:
    try:
        _borrower.pool = pool
        yield
    finally:
        _borrower.pool = POOL


def held_by_graph(arrays: list[Any]) -> list[Any]:
    """What a captured launch must keep. Only a graph's own pool may lend the same memory again."""
    return arrays if _borrower.pool is POOL else list(map(memory_of, arrays))


def trim() -> None:
    with _lock:
        POOL.release()


def memory_of(array: NDArray[Any]) -> Any:
    """What keeps an array's memory allocated, but lets the pool lend it again."""
    owner: Any = array
    while type(owner) is np.ndarray:
        owner = owner.base
    return owner.block if type(owner) is _Loan else array
