"""safetensors files, read and written a tensor at a time, so that no model is ever copied whole."""

import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Module
from numbaformer.errors import InputError
from numbaformer.files import FilePath, open_shared, read_into, whole_file

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
_TYPES: dict[str, Any] = {**_FLOATS, "I64": "<i8", "I32": "<i4"}
LINE_BYTES = 64  # the first tensor starts on a cache line
_LFS_POINTER = b"version https://git-lfs"


class Pending(NamedTuple):
    """A tensor whose values are fetched only when they are written."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    type: str = "F32"


class TensorFile(Mapping[str, NDArray[Any]]):
    """Reads each tensor when it is asked for. The file may move or be deleted meanwhile.

    Nothing is mapped, since a mapping changes, or kills the process, when its file is overwritten. Reading
    an overwritten file is an error. A pickle holds the file's path, and none of its tensors.
    """

    def __init__(self, path: FilePath) -> None:
        self.name, self._path = os.fspath(path), Path(path).absolute()
        self._opened_as = self._stamp()
        self._check_format()
        length = int.from_bytes(self._read(0, 8).tobytes(), "little")
        self._header: dict[str, Any] = json.loads(self._read(8, length).tobytes())
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self._start = 8 + length
        self._checksums: dict[str, int] = {}  # of each tensor, as it was first read

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file"}

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)

    def __contains__(self, name: object) -> bool:
        return name in self._header

    def __getitem__(self, name: str) -> NDArray[Any]:
        self._check_type(name)
        return self._tensor(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """`self[name].shape`, with nothing read."""
        self._check_type(name)
        return tuple(self._header[name]["shape"])

    def of_type(self, name: str, kind: str) -> NDArray[Any]:
        """A tensor that must have this one of safetensors' types."""
        if self._header.get(name, {}).get("dtype") != kind:
            raise InputError(f"there is no {kind} tensor {name}")
        return self._tensor(name)

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(math.prod(entry["shape"]) for entry in self._header.values())

    @cached_property
    def _file(self) -> IO[bytes]:
        try:
            file = open_shared(self._path)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror or error}") from None
        weakref.finalize(self, file.close)
        return file

    def _check_format(self) -> None:
        """safetensors makes sure that the header fits the file."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self._path, "numpy"):
                pass
        except (OSError, SafetensorError) as error:
            is_pointer = self._file.read(len(_LFS_POINTER)) == _LFS_POINTER
            cause = "it is a Git LFS pointer, not the weights: run git lfs pull" if is_pointer else error
            raise InputError(f"cannot read {self.name}: {cause}") from None

    def _check_type(self, name: str) -> None:
        if (kind := self._header[name]["dtype"]) not in (*_FLOATS, "I64"):
            raise InputError(f"the tensor {name} is {kind}, not float32, float16 or bfloat16")

    def _tensor(self, name: str) -> NDArray[Any]:
        entry = self._header[name]
        if entry["dtype"] == "BF16":
            import_module("ml_dtypes")  # which gives NumPy the type, for 9 MB
        begin, end = entry["data_offsets"]
        contents = self._read(self._start + begin, end - begin)
        checksum = _checksum(contents)  # which notices a copy that kept the file's size and date
        if self._checksums.setdefault(name, checksum) != checksum:
            raise self._overwritten()
        return np.ndarray(entry["shape"], _TYPES[entry["dtype"]], contents)

    def _read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """These bytes, from the start of a cache line, as kernels prefer them."""
        memory = np.empty(size + LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % LINE_BYTES
        contents = memory[start : start + size]
        try:
            count = read_into(self._file, offset, contents.data)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror or error}") from None
        if count < size or self._stamp() != self._opened_as:  # last, since it may have changed meanwhile
            raise self._overwritten()
        return contents

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _overwritten(self) -> InputError:
        return InputError(
            f"{self.name} has been overwritten since it was loaded, and its exact weights are needed: "
            "load the model again"
        )


def _checksum(contents: NDArray[np.uint8]) -> int:
    """The sum of its whole 8-byte words, which takes a fraction of the time that reading them does."""
    return int(contents[: len(contents) // 8 * 8].view(np.uint64).sum())


def write_tensors(path: Path, tensors: Mapping[str, Pending], metadata: dict[str, str] | None = None) -> None:
    """An earlier file is replaced only once the new one is whole."""
    header, size = dict[str, Any]({"__metadata__": metadata} if metadata else {}), 0
    for name, (shape, _, kind) in tensors.items():
        start, size = size, size + math.prod(shape) * np.dtype(_TYPES[kind]).itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % LINE_BYTES)
    with whole_file(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, read, kind in tensors.values():
            file.write(np.ascontiguousarray(read(), _TYPES[kind]).ravel().view(np.uint8).data)


def pending_weights(module: Module, prefix: str = "") -> dict[str, Pending]:
    return {prefix + name: Pending(each.shape, each.numpy) for name, each in module.parameters().items()}


def save_weights(module: Module, path: FilePath) -> None:
    """Write any module's weights."""
    write_tensors(Path(path), pending_weights(module))


def load_weights(module: Module, path: FilePath) -> None:
    """Fill a module that is built like the one that was saved, on whichever device it is."""
    file = TensorFile(path)
    try:
        module.load_weights(file)
    except InputError as error:
        raise InputError(f"cannot load {file.name}: {error}") from None
