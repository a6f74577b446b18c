"""The few calls that reach NVIDIA's driver. Everything goes through one stream, in order."""

import ctypes
import os
import sys
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from numbaformer.errors import DeviceError
from numbaformer.forks import free_in_child

_OLDEST_DRIVER = 12000  # CUDA 12.0
_OLDEST_GPU = (7, 5)
_OUT_OF_MEMORY, _NOT_INITIALISED = 2, 3
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_DYNAMIC_SHARED = 75, 76, 8
_ARGUMENT_BYTES = 4096
_PINNED_BYTES, _PINNED_SLOTS = 4 << 20, 4  # so the host runs at most four batches ahead
_RELAXED_CAPTURE = 2  # which lets other threads go on calling the driver
_AFTER_FORK = (
    "CUDA cannot be used in a process that was forked after its parent had used it: start processes with "
    'multiprocessing.get_context("spawn"), or use the GPU only after the fork'
)

Launch: TypeAlias = tuple[Any, tuple[int, int, int], int, int, bytes]
"""A function, its grid, its threads, its bytes of shared memory, and its arguments."""


class Driver(Protocol):
    name: str
    capability: tuple[int, int]

    def allocate(self, size: int) -> int:
        """A device address, or MemoryError."""

    def free(self, address: int) -> None: ...

    def free_memory(self) -> int:
        """Bytes that no program holds."""

    def zero(self, address: int, size: int) -> None: ...

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """The array may be changed as soon as this returns."""

    def download(self, array: NDArray[Any], address: int) -> None: ...

    def load(self, ptx: str, shared_bytes: int) -> Any:
        """The one kernel that the PTX holds."""

    def launch(
        self, function: Any, grid: tuple[int, int, int], threads: int, shared_bytes: int, arguments: bytes
    ) -> None: ...

    def load_graph(self, launches: list[Launch]) -> Any:
        """Something that makes all these launches, in order."""

    def launch_graph(self, graph: Any) -> None: ...

    def free_graph(self, graph: Any) -> None: ...

    def synchronize(self) -> None: ...


def entry_name(ptx: str) -> str:
    return ptx.partition(".entry ")[2].partition("(")[0].strip()


def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class NvidiaDriver:
    """One of the GPUs that CUDA_VISIBLE_DEVICES leaves visible. Past the last, ordinals go round again."""

    def __init__(self, ordinal: int = 0) -> None:
        try:
            self._cuda = _library()
        except OSError:
            raise DeviceError(
                "no NVIDIA driver was found: install one (version 525 or later), or use --device cpu"
            ) from None
        if status := self._cuda.cuInit(0):
            hint = f". {_AFTER_FORK}" if status == _NOT_INITIALISED else ""  # as after PyTorch has used it
            raise DeviceError(
                f"the NVIDIA driver found no usable GPU ({self._describe(status)}): "
                f"check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu{hint}"
            )
        self._process = os.getpid()
        self._context: c_void_p | None = None
        self._open_gpu(ordinal)
        self.stream, self._capturing = (self._create("cuStreamCreate", 1) for _ in range(2))
        self._pinned = [
            (self._create("cuMemHostAlloc", c_size_t(_PINNED_BYTES), 0), self._create("cuEventCreate", 2))
            for _ in range(_PINNED_SLOTS)
        ]
        # cuLaunchKernel's `extra`: the address of the packed arguments, then the address of their size.
        self._arguments, self._size = ctypes.create_string_buffer(_ARGUMENT_BYTES), c_size_t()
        self._extra = (c_void_p * 5)(1, ctypes.addressof(self._arguments), 2, ctypes.addressof(self._size), 0)
        self._lock = threading.Lock()
        free_in_child(self._lock)  # so that a child reaches its error

    def _open_gpu(self, ordinal: int) -> None:
        version, count, gpu, major, minor = (c_int() for _ in range(5))
        name = ctypes.create_string_buffer(256)
        self.call("cuDriverGetVersion", byref(version))
        self.call("cuDeviceGetCount", byref(count))
        self.call("cuDeviceGet", byref(gpu), ordinal % max(1, count.value))
        self.call("cuDeviceGetName", name, len(name), gpu)
        self.call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, gpu)
        self.call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, gpu)
        self.name, self.capability = name.value.decode(), (major.value, minor.value)
        if self.capability < _OLDEST_GPU:
            raise DeviceError(
                f"{self.name} has compute capability {major.value}.{minor.value}, and the kernels need 7.5 "
                "or later (a T4 or an RTX 20 series, or newer): use --device cpu"
            )
        if version.value < _OLDEST_DRIVER:
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}, and "
                "the kernels need 12.0: update it to version 525 or later, or use --device cpu"
            )
        self._context = self._create("cuDevicePrimaryCtxRetain", gpu)

    def call(self, name: str, *arguments: Any) -> None:
        """Each call makes our context current, since another library may have chosen another GPU."""
        if self._is_forked():
            raise DeviceError(_AFTER_FORK)
        if self._context is not None:
            self._cuda.cuCtxSetCurrent(self._context)
        status = getattr(self._cuda, name)(*arguments)
        if status == _OUT_OF_MEMORY and name == "cuMemAlloc_v2":
            raise MemoryError
        if status:
            raise DeviceError(f"the NVIDIA driver failed in {name}: {self._describe(status)}")

    def allocate(self, size: int) -> int:
        return int(self._create("cuMemAlloc_v2", c_size_t(size)).value or 0)

    def free(self, address: int) -> None:
        if not self._is_forked():  # a child's garbage is still its parent's memory
            self.synchronize()
            self.call("cuMemFree_v2", c_uint64(address))

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def zero(self, address: int, size: int) -> None:
        self.call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), self.stream)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """By way of pinned memory, from which the copy runs while the host goes on."""
        with self._lock:
            for start in range(0, array.nbytes, _PINNED_BYTES):
                size = min(_PINNED_BYTES, array.nbytes - start)
                pinned, copied = self._pinned[0]
                self._pinned.append(self._pinned.pop(0))
                self.call("cuEventSynchronize", copied)
                ctypes.memmove(pinned, array.ctypes.data + start, size)
                self.call(
                    "cuMemcpyHtoDAsync_v2", c_uint64(address + start), pinned, c_size_t(size), self.stream
                )
                self.call("cuEventRecord", copied, self.stream)

    def download(self, array: NDArray[Any], address: int) -> None:
        target, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, self.stream)
        self.synchronize()

    def load(self, ptx: str, shared_bytes: int) -> c_void_p:
        module, function = self._create("cuModuleLoadData", c_char_p(ptx.encode())), c_void_p()
        self.call("cuModuleGetFunction", byref(function), module, entry_name(ptx).encode())
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
        return function

    def launch(
        self, function: Any, grid: tuple[int, int, int], threads: int, shared_bytes: int, arguments: bytes
    ) -> None:
        with self._lock:
            self._enqueue(self.stream, (function, grid, threads, shared_bytes, arguments))

    def _enqueue(self, stream: c_void_p, launch: Launch) -> None:
        """The caller holds the lock, since every launch shares one buffer of arguments."""
        function, grid, threads, shared_bytes, arguments = launch
        call = (function, *grid, threads, 1, 1, shared_bytes, stream, None, self._extra)
        self._arguments.raw, self._size.value = arguments, len(arguments)
        self.call("cuLaunchKernel", *call)

    def load_graph(self, launches: list[Launch]) -> c_void_p:
        graph, stream = c_void_p(), self._capturing
        with self._lock:
            self.call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                for launch in launches:
                    self._enqueue(stream, launch)
            finally:
                self.call("cuStreamEndCapture", stream, byref(graph))
        executable = self._create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.call("cuGraphDestroy", graph)
        return executable

    def launch_graph(self, graph: c_void_p) -> None:
        self.call("cuGraphLaunch", graph, self.stream)

    def free_graph(self, graph: c_void_p) -> None:
        if not self._is_forked():
            self.call("cuGraphExecDestroy", graph)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def _is_forked(self) -> bool:
        return os.getpid() != self._process

    def _create(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def _describe(self, status: int) -> str:
        text = c_char_p()
        self._cuda.cuGetErrorString(c_uint(status), byref(text))
        return text.value.decode() if text.value else f"error {status}"
