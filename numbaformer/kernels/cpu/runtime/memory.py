"""Aligned memory, and arrays that give their block back to the pool when their last view dies."""

import ctypes
import math
import mmap
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from numbaformer.kernels.cpu.runtime.job import address_of
from numbaformer.kernels.pool import Pool

_ALIGNMENT = 64  # a cache line, and the widest vector
_MAPPED = 1 << 18, 1 << 25  # bytes. The C library maps larger blocks itself
_HUGE_FROM = 1 << 22  # as NumPy has it
_FLOAT32 = np.dtype(np.float32)


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -address_of(raw) % _ALIGNMENT
    return raw[start : start + size]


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

    __slots__ = ("block", "shelf")

    def __del__(self) -> None:
        self.shelf.append(self.block)


POOL = Pool(_block)
_lock = threading.Lock()


def empty(shape: tuple[int, ...], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """An unwritten array from the pool: float32, unless another type is named."""
    kind = _FLOAT32 if dtype is None else np.dtype(dtype)
    with _lock:
        block, shelf = POOL.take(int(math.prod(shape)) * kind.itemsize)
    loan = _Loan.from_address(address_of(block))
    loan.block, loan.shelf = block, shelf
    return np.ndarray(shape, kind, loan)


def trim() -> None:
    with _lock:
        POOL.release()


def memory_of(array: NDArray[Any]) -> Any:
    """What keeps an array's memory allocated, but lets the pool lend it again."""
    owner: Any = array
    while type(owner) is np.ndarray:
        owner = owner.base
    return owner.block if type(owner) is _Loan else array


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
