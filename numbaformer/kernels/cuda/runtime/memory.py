"""Device memory: pooled activations, the staged batch, and weights with their bfloat16 twins."""

import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.errors import DeviceError
from numbaformer.forks import free_in_child
from numbaformer.kernels.cuda.runtime.driver import Driver, Launch
from numbaformer.kernels.cuda.simd.pointer import ITEM_SIZES
from numbaformer.kernels.pool import GIVE_BACK, Pool

Argument: TypeAlias = tuple[int, int, int, int]
"""A matrix as a kernel takes it: address, rows, columns, and elements from one row to the next."""

ABSENT: Argument = (0, 0, 0, 0)
_ALIGNMENT = 256


class DeviceArray:
    """A vector or a matrix on the GPU. `base` owns the memory."""

    __slots__ = ("address", "base", "dtype", "matrix", "shape")

    def __init__(self, address: int, shape: tuple[int, ...], dtype: str, base: Any) -> None:
        self.address, self.shape, self.dtype, self.base = address, shape, dtype, base
        rows, columns = shape if len(shape) == 2 else (1, math.prod(shape))
        self.matrix: Argument = (address, rows, columns, columns)

    def columns(self, start: int, count: int) -> Argument:
        address, rows, _, stride = self.matrix
        return address + start * ITEM_SIZES[self.dtype], rows, count, stride

    def rows(self, start: int, count: int) -> "DeviceArray":
        """Rows of a matrix, or elements of a vector."""
        row_bytes = math.prod(self.shape[1:]) * ITEM_SIZES[self.dtype]
        return DeviceArray(self.address + start * row_bytes, (count, *self.shape[1:]), self.dtype, self)


class _Pooled(DeviceArray):
    """Its base is a block of a pool. With one stream, the next borrower's kernels run after its own."""

    __slots__ = ("give_back",)
    give_back: Callable[[], None]
    __del__ = GIVE_BACK


class Weights:
    """Float32 memory of its own. Its twin holds the same values in bfloat16 unless it is `stale`."""

    def __init__(self, memory: "Memory", size: int, item_size: int = 4) -> None:
        self.size = -(-max(size, 1) // 64) * 64
        self.address = memory.allocate(self.size * item_size)
        self.twin: Weights | None = None
        self.stale = True
        memory.driver.zero(self.address, self.size * item_size)
        weakref.finalize(self, memory.free, self.address).atexit = False


def matrix(array: DeviceArray | None) -> Argument:
    return ABSENT if array is None else array.matrix


def to_bfloat16(array: NDArray[Any]) -> NDArray[np.uint16]:
    """The upper half of each float32, rounded to the nearest, ties to even."""
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


class _Caller(threading.local):
    """A Python thread's graph capture, if it is making one."""

    captured: list[Launch] | None = None
    pool: Pool[DeviceArray] | None = None


class Memory:
    """One GPU's memory, which its back ends share."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.pool: Pool[DeviceArray] = Pool(
            lambda size: DeviceArray(self.allocate(size), (size // 4,), "int32", None),
            lambda block: self.free(block.address),
        )
        self.caller = _Caller()
        self.lock = threading.RLock()  # Python's threads share the pool, the staged batch and the twins
        free_in_child(self.lock)
        self._sizes: dict[int, int] = {}
        self.staged = 0  # bytes that wait in `_host` for the next launch
        self._host = np.empty(1 << 16, np.uint8)
        self._slab: DeviceArray | None = None

    def allocate(self, size: int) -> int:
        try:
            address = self.driver.allocate(size)
        except MemoryError:
            with self.lock:
                if self.pool.release():
                    return self.allocate(size)
            raise DeviceError(
                f"{self.driver.name} is out of memory ({self.held / 1e6:,.1f} MB held, {size / 1e6:,.1f} MB "
                "more needed): lower --batch-size or --batch-tokens, use --precision bfloat16, or close "
                "other programs that use the GPU"
            ) from None
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        del self._sizes[address]
        self.driver.free(address)

    @property
    def held(self) -> int:
        """Bytes taken from the driver."""
        return sum(self._sizes.values())

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return self.borrow(self.caller.pool or self.pool, shape, dtype)

    def borrow(self, pool: Pool[DeviceArray], shape: tuple[int, ...], dtype: str) -> DeviceArray:
        with self.lock:
            block, shelf = pool.take(math.prod(shape) * ITEM_SIZES[dtype])
        array = _Pooled(block.address, shape, dtype, block)
        array.give_back = partial(shelf.append, block)
        return array

    def cancel_capture(self) -> None:
        """For whatever a replay would skip."""
        self.caller.captured = self.caller.pool = None

    def stage(self, array: NDArray[Any]) -> DeviceArray:
        """Give an array its place on the device now, and send it along with the others in `flush`."""
        self.cancel_capture()
        with self.lock:
            needed = self.staged + array.nbytes
            if needed > len(self._host):
                self.flush()
                self._host = np.empty(2 * needed, np.uint8)  # so that the next such batch goes in one piece
            if self._slab is None:
                self._slab = self.empty((len(self._host) // 4,), "int32")
            start = self.staged
            self._host[start : start + array.nbytes] = array.ravel().view(np.uint8)
            self.staged = min(len(self._host), start + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT)
            dtype = "int32" if array.dtype.kind == "i" else "float32"
            return DeviceArray(self._slab.address + start, array.shape, dtype, self._slab)

    def flush(self) -> None:
        with self.lock:
            if self._slab is not None and self.staged:
                self.driver.upload(self._slab.address, self._host[: self.staged])
            self._slab, self.staged = None, 0

    def write(self, target: DeviceArray, array: NDArray[Any]) -> None:
        self.cancel_capture()
        if array.size:
            bits = (
                to_bfloat16(array)
                if target.dtype == "bfloat16"
                else np.ascontiguousarray(array, target.dtype)
            )
            self.driver.upload(target.address, bits)
        if isinstance(target.base, Weights):
            target.base.stale = True

    def download(self, source: DeviceArray) -> NDArray[Any]:
        self.cancel_capture()
        self.flush()
        halves = source.dtype == "bfloat16"
        array = np.empty(source.shape, np.uint16 if halves else source.dtype)
        if array.size:
            self.driver.download(array, source.address)
        return (array.astype(np.uint32) << 16).view(np.float32) if halves else array
