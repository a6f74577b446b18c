"""safetensors files, read and written a tensor at a time, so that no model is ever copied whole."""

import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbaformer.core.module import Module
from numbaformer.errors import InputError
from numbaformer.files import FilePath, open_shared, whole_file

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
_TYPES: dict[str, Any] = {**_FLOATS, "I64": "<i8", "I32": "<i4"}
LINE_BYTES = 64  # the first tensor starts on a cache line


class Pending(NamedTuple):
    """A tensor whose values are fetched only when they are written."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    type: str = "F32"


class TensorFile(Mapping[str, NDArray[Any]]):
    """Each tensor is mapped by itself, and leaves memory with its array. The file may move or be deleted."""

    def __init__(self, path: FilePath) -> None:
        from safetensors import SafetensorError, safe_open

        self.name = os.fspath(path)
        try:
            with safe_open(path, "numpy") as checked:  # which makes sure that the header fits the file
                self.metadata: dict[str, str] = checked.metadata() or {}
            self._file = open_shared(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {self.name}: {error}") from None
        weakref.finalize(self, self._file.close)
        self._header: dict[str, Any] = json.loads(
            self._file.read(int.from_bytes(self._file.read(8), "little"))
        )
        self._header.pop("__metadata__", None)
        self._start, self._opened_as = self._file.tell(), self._stamp()

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)

    def __contains__(self, name: object) -> bool:
        return name in self._header

    def __getitem__(self, name: str) -> NDArray[Any]:
        kind, shape, (begin, end) = (self._header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if kind not in (*_FLOATS, "I64"):
            raise InputError(f"the tensor {name} is {kind}, not float32, float16 or bfloat16")
        if kind == "BF16":
            import_module("ml_dtypes")  # which gives NumPy the type, for 9 MB
        if self._stamp() != self._opened_as:
            raise InputError(
                f"{self.name} has been overwritten since it was loaded, and its exact weights are needed"
            )
        if begin == end:
            return np.zeros(shape, _TYPES[kind])
        mapped = np.memmap(self._file, np.uint8, "r", self._start + begin, end - begin)
        return np.ndarray(shape, _TYPES[kind], mapped)

    def in_place(self, name: str, kind: str) -> NDArray[Any]:
        """A tensor to compute with where it lies, in one mapping of the whole file. Writes stay in memory."""
        if (entry := self._header.get(name, {})).get("dtype") != kind:
            raise InputError(f"there is no {kind} tensor {name}")
        return np.ndarray(entry["shape"], _TYPES[kind], self._whole, self._start + entry["data_offsets"][0])

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(math.prod(entry["shape"]) for entry in self._header.values())

    @cached_property
    def _whole(self) -> NDArray[np.uint8]:
        return np.memmap(self._file, np.uint8, "c")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class Renamed(Mapping[str, NDArray[Any]]):
    """Some of a mapping's tensors under other names, still read one at a time."""

    tensors: Mapping[str, NDArray[Any]]
    names: dict[str, str]  # from the new to the old

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.tensors[self.names[name]]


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
