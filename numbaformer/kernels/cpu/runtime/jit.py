"""Compiling a CPU kernel, and the disk cache of the results.

Numba's own cache notices neither a changed callee in another file nor changed flags. Here a cached
file's name holds a digest of all the kernel sources and of everything else that shapes the machine code.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

from numbaformer.collector import collector_paused
from numbaformer.forks import hold_during_fork
from numbaformer.kernels.announcing import announce
from numbaformer.kernels.cpu.simd.compiler import compile_function
from numbaformer.kernels.cpu.simd.target import CODEGEN, PROCESSOR


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


_PACKAGE = Path(__file__).parents[1]
_SOURCES = _digest(map(Path.read_bytes, sorted([*_PACKAGE.parent.glob("*.py"), *_PACKAGE.rglob("*.py")])))
_SETTINGS = _digest(
    repr(setting).encode()
    for setting in (
        PROCESSOR,
        sys.implementation.cache_tag,
        numba.__version__,
        llvmlite.__version__,
        numba.config.BOUNDSCHECK,
        numba.config.OPT,
        numba.config.DEBUGINFO_DEFAULT,
    )
)


def _places() -> list[Path]:
    """Where a cache may lie, the first choice first. Each installation has a folder of its own."""
    name = f"kernels-{_digest([os.fsencode(_PACKAGE)])}"
    places = [_PACKAGE / "__pycache__" / "kernels", Path(user_cache_dir("numbaformer", False), name)]
    if numba.config.CACHE_DIR:
        places.insert(0, Path(numba.config.CACHE_DIR, f"numbaformer-{name}"))
    return places


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@cache
def _writable_folder() -> Path | None:
    return next(filter(_is_writable, _places()), None)


@cache
def _readable_folders() -> list[Path]:
    """The one that is written to, and any that is read-only, as the cache in a container's image is."""
    writable = _writable_folder()
    existing = filter(os.path.isdir, _places())
    return [folder for folder in existing if folder == writable or not _is_writable(folder)]


def _file_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}-{_SETTINGS}-{_SOURCES}.bin"


def should_be_cached(function: Callable[..., Any]) -> bool:
    """Whether the cache lacks a function, and can be written to."""
    is_cached = any(os.path.exists(folder / _file_name(function)) for folder in _readable_folders())
    return not is_cached and _writable_folder() is not None


def _read(path: Path) -> tuple[str, Any] | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, payload = contents[:16], contents[16:]
    if checksum != _digest([payload]).encode():
        return None
    symbol, state = pickle.loads(payload)
    return symbol, CODEGEN.unserialize_library(state)


def _write(path: Path, symbol: str, library: Any) -> None:
    """Rename a finished file into place, since several processes may fill a cold cache at once."""
    payload = pickle.dumps((symbol, library.serialize_using_object_code()))
    with suppress(OSError):
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        draft.write_bytes(_digest([payload]).encode() + payload)
        draft.replace(path)
        for outdated in path.parent.glob(path.name.replace(_SOURCES, "*")):
            if outdated != path:
                outdated.unlink()


def _announce() -> None:
    if _writable_folder():
        announce("numbaformer: compiling kernels for this processor; later runs reuse them")
    else:
        announce(
            "numbaformer: compiling kernels for this processor. It cannot write its kernel cache anywhere, "
            "so every run will: set NUMBA_CACHE_DIR to a writable folder"
        )


_libraries: list[Any] = []  # machine code lasts only as long as its library
hold_during_fork(global_compiler_lock)


def machine_code(function: Callable[..., Any], arguments: tuple[Any, ...], for_c: bool = False) -> int:
    """The address of a function, loaded from the cache or compiled into it."""
    name = _file_name(function)
    with global_compiler_lock:
        cached = (_read(folder / name) for folder in _readable_folders())
        found = next(filter(None, cached), None)
        if found is None:
            _announce()
            with collector_paused():
                found = compile_function(function, arguments, for_c)
            if folder := _writable_folder():
                _write(folder / name, *found)
        symbol, library = found
        _libraries.append(library)
        return int(library.get_pointer_to_function(symbol))
