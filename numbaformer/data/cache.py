"""A tokenised corpus: named arrays that grow on the disk, and the one file from which they are mapped.

The file holds the arrays, then a JSON object that says where they are, then that object's length and a CRC.
"""

import hashlib
import json
import mmap
import struct
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from numbaformer.data import spool
from numbaformer.data.lines import BLOCK, open_file
from numbaformer.data.packed import Packed
from numbaformer.data.readers.folders import text_files
from numbaformer.files import open_shared, whole_file

CACHE = "corpus.cache"
_VERSION = 4  # of the file, and of the way from text to ids
_TRAILER = struct.Struct("<II")
_LARGE_PAGE = 1 << 21  # bytes. Reading one byte may map all of so many round it
_DAMAGE = OSError, ValueError, LookupError, TypeError, struct.error

Arrays: TypeAlias = dict[str, NDArray[Any]]


class Writer:
    """Until `save`, nothing has a name on the disk, so a failure or a kill leaves nothing behind."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._files = folder, dict[str, tuple[IO[bytes], str]]()

    def append(self, name: str, values: NDArray[Any]) -> None:
        if name not in self._files:
            self._files[name] = spool.scratch_file(self, self._folder), values.dtype.str
        file, kind = self._files[name]
        file.write(values.astype(kind, copy=False).tobytes())

    def append_ids(self, name: str, ids: NDArray[Any], vocab_size: int) -> None:
        self.append(name, ids.astype(np.uint16 if vocab_size <= 1 << 16 else np.int32))

    def append_sequences(self, name: str, ids: NDArray[Any], lengths: NDArray[Any], vocab_size: int) -> None:
        """For `sequences` to give back."""
        self.append(f"{name} ends", self.count(name) + lengths.cumsum(dtype=np.int64))
        self.append_ids(name, ids, vocab_size)

    def append_rows(self, name: str, sequences: Sequence[NDArray[np.float32]]) -> None:
        """`[length, features]` arrays with the same features, for `rows` to give back."""
        values = np.concatenate(sequences, dtype=np.float32)
        done = self.count(name) // values.shape[1]
        self.append(f"{name} ends", done + np.cumsum([len(each) for each in sequences], dtype=np.int64))
        self.append(name, values)

    def count(self, name: str) -> int:
        if name not in self._files:
            return 0
        file, kind = self._files[name]
        return file.tell() // np.dtype(kind).itemsize

    @property
    def is_small(self) -> bool:
        """Whether the arrays are as quick to make again as to keep."""
        return sum(file.tell() for file, _ in self._files.values()) <= spool.IN_MEMORY

    def arrays(self) -> Arrays:
        """The arrays as they stand, which last only as long as this process."""
        arrays = {}
        for name, (file, kind) in self._files.items():
            size = file.tell()
            file.seek(0)
            arrays[name] = np.frombuffer(file.read() if size <= spool.IN_MEMORY else _mapped(file), kind)
            file.seek(size)
        return arrays

    def save(self, path: Path, facts: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            check = 0
            for part in self._parts(facts):
                file.write(part)
                check = zlib.crc32(part, check)
            file.write(_TRAILER.pack(len(part), check))

    def _parts(self, facts: dict[str, Any]) -> Iterator[bytes]:
        places, start = {}, 0
        for name, (file, kind) in self._files.items():
            places[name], size = (kind, self.count(name), start), file.tell()
            file.seek(0)
            while part := file.read(BLOCK):
                yield part
            yield bytes(-size % 8)
            start += size + -size % 8
        yield json.dumps({"facts": facts, "arrays": places}).encode()


def load(path: Path, key: str) -> tuple[dict[str, Any], Arrays] | None:
    """The facts and the arrays, unless the file is missing or damaged, or its facts have another `key`."""
    with suppress(*_DAMAGE):
        data, contents, check = _open(path)
        if contents["facts"]["key"] == key and _checksum(data) == check:
            arrays = {name: np.frombuffer(data, *place) for name, place in contents["arrays"].items()}
            return contents["facts"], arrays
    return None


def _checksum(data: mmap.mmap) -> int:
    contents, check = np.frombuffer(data, np.uint8)[: -_TRAILER.size], 0
    for start in range(0, len(contents), _LARGE_PAGE):
        check = zlib.crc32(unmapped(contents[start : start + _LARGE_PAGE]).data, check)
    return check


def unmapped(part: NDArray[Any]) -> NDArray[Any]:
    """A contiguous part of an array. If that is mapped, a copy; and the process lets go of those pages."""
    owner: Any = part
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or sys.platform == "win32":  # Windows trims them by itself
        return part
    copy, start = part.copy(), part.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
    first = max(0, start - _LARGE_PAGE) // mmap.PAGESIZE * mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, first, start - first + part.nbytes + _LARGE_PAGE)
    return copy


def is_cache(path: Path) -> bool:
    with suppress(*_DAMAGE):
        return "key" in _open(path)[1]["facts"]
    return False


def _open(path: Path) -> tuple[mmap.mmap, Any, int]:
    with open_shared(path) as file:
        data = _mapped(file)
    length, check = _TRAILER.unpack(data[-_TRAILER.size :])
    return data, json.loads(data[-_TRAILER.size - length : -_TRAILER.size]), check


def sequences(arrays: Arrays, name: str) -> Packed:
    return Packed(arrays[name], arrays[f"{name} ends"])


def rows(arrays: Arrays, name: str) -> Packed:
    ends = arrays[f"{name} ends"]
    return Packed(arrays[name].reshape(ends[-1], -1), ends)


def key_of(paths: Sequence[str], *settings: object) -> str | None:
    """Changes if a file's contents or a setting does. A pipe has none, since it can be read only once."""
    files = [file for path in map(Path, paths) for file in (text_files(path) if path.is_dir() else [path])]
    if not all(map(Path.is_file, files)):
        return None
    digest = hashlib.sha256(ascii((_VERSION, settings, files)).encode())  # a name tells a format or a label
    for path in files:
        with open_file(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _mapped(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
