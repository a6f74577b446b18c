"""Global, local and parameter memory, with checks of bounds and alignment.

The high half of a 64-bit address names a window: shared memory, local memory, the running module's
variables, or one allocation. Allocations never reuse a window, so no stray access lands in a neighbour,
and a freed address stays invalid.

Every space loads and stores `[lanes, count]` elements at an address for each of the given lanes.
"""

import numpy as np

from .errors import KernelError, LaneError

WINDOW = 1 << 32
SHARED_WINDOW, LOCAL_WINDOW, MODULE_WINDOW, FIRST_ALLOCATION = 1, 2, 3, 16


def poisoned(size):
    """Bytes that read as NaN, padded so that they can be viewed as rows of 16."""
    return np.full(-(-size // 16) * 16, 0xFF, np.uint8)


def extent(addresses, lanes, size):
    """The first byte that aligned accesses of this size touch, and the one past their last."""
    if int(np.bitwise_or.reduce(addresses)) % size:
        i = (addresses % size != 0).argmax()
        raise LaneError(f"misaligned access of {size} bytes at {int(addresses[i]):#x}", lanes[i])
    return int(np.minimum.reduce(addresses)), int(np.maximum.reduce(addresses)) + size


def check_range(space, addresses, lanes, size, start, end):
    low, high = extent(addresses, lanes, size)
    if low < start or high > end:
        i = addresses.argmin() if low < start else addresses.argmax()
        where = f"byte {int(addresses[i]) - start} of {end - start}"
        raise LaneError(f"{space} access of {size} bytes out of range, at {where}", lanes[i])
    return low, high


def take_rows(data, rows, dtype, count):
    return data.view(dtype).reshape(-1, count).take(rows, axis=0)


def put_rows(data, rows, values):
    row = f"V{values.shape[1] * values.itemsize}"  # opaque rows scatter faster than a 2-D index
    data.view(row)[rows] = np.ascontiguousarray(values).view(row)[:, 0]


class GlobalMemory:
    def __init__(self):
        self._allocations = {}  # window -> (bytes, size)
        self._next_window = FIRST_ALLOCATION

    def allocate(self, size):
        window, self._next_window = self._next_window, self._next_window + 1
        self._allocations[window] = poisoned(size), size
        return window * WINDOW

    def free(self, address):
        """Give back an allocation, and return its size."""
        if address % WINDOW or address // WINDOW not in self._allocations:
            raise KernelError(f"free of {address:#x}, which is not a live allocation")
        return self._allocations.pop(address // WINDOW)[1]

    def enter_module(self, variables):
        self._allocations[MODULE_WINDOW] = variables, len(variables)

    def bytes_at(self, address, size):
        """A view for the host."""
        window, offset = divmod(address, WINDOW)
        data, limit = self._allocations.get(window, (None, -1))
        if offset + size > limit:
            raise KernelError(self._describe(address, size))
        return data[offset : offset + size]

    def load(self, addresses, lanes, dtype, count):
        parts = list(self._locate(addresses, lanes, dtype.itemsize * count))
        if len(parts) == 1:
            return take_rows(*parts[0][1:], dtype, count)
        values = np.empty((len(lanes), count), dtype)
        for chosen, data, rows in parts:
            values[chosen] = take_rows(data, rows, dtype, count)
        return values

    def store(self, addresses, lanes, values):
        for chosen, data, rows in self._locate(addresses, lanes, values.shape[1] * values.itemsize):
            put_rows(data, rows, values[chosen])

    def _locate(self, addresses, lanes, size, chosen=slice(None)):
        """For each allocation touched: which of the accesses, its bytes, and their rows of `size` in it."""
        some, lanes_of_some = addresses[chosen], lanes[chosen]
        low, high = extent(some, lanes_of_some, size)
        window = low // WINDOW
        if window != (high - size) // WINDOW:
            windows = addresses // WINDOW
            for window in np.unique(windows):
                yield from self._locate(addresses, lanes, size, windows == window)
            return
        data, limit = self._allocations.get(window, (None, -1))
        if high - window * WINDOW > limit:
            raise LaneError(self._describe(high - size, size), lanes_of_some[some.argmax()])
        yield chosen, data, (some.view(np.int64) - window * WINDOW) >> size.bit_length() - 1

    def _describe(self, address, size):
        window = (address + WINDOW // 2) // WINDOW
        access = f"global access of {size} bytes at {address:#x}"
        if window in self._allocations:
            where = f"byte {address - window * WINDOW} of {self._allocations[window][1]}"
            return f"{access} is outside an allocation: {where}"
        if FIRST_ALLOCATION <= window < self._next_window:
            return f"{access} is to freed memory"
        return f"{access} is outside every allocation"


class PrivateMemory:
    """`size` bytes for each lane (local memory), or with a stride of 0 the same for all (parameters)."""

    def __init__(self, name, data, size, stride):
        self._name, self._data, self._size, self._stride = name, data, size, stride

    def _rows(self, addresses, lanes, size):
        check_range(self._name, addresses, lanes, size, 0, self._size)
        return (lanes * self._stride + addresses.astype(np.intp)) // size

    def load(self, addresses, lanes, dtype, count):
        return take_rows(self._data, self._rows(addresses, lanes, dtype.itemsize * count), dtype, count)

    def store(self, addresses, lanes, values):
        put_rows(self._data, self._rows(addresses, lanes, values.shape[1] * values.itemsize), values)
