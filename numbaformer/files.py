"""Files and folders that appear whole or not at all, and JSON that is read within limits."""

import json
import os
import re
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from numbaformer.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 1  # of a model's folder
DEEPEST = 100  # levels of JSON's arrays and objects

_DRAFT = re.compile(r"\.numbaformer-(\d+)-[0-9a-f]{8}\.partial")  # with the id of the process that writes it
_MOVING = "moving.json"  # in a staged folder: the files that have begun to move out of it
_LONGEST_READ = 1 << 30  # bytes. macOS refuses 2 GB at once
_SEEKING = threading.Lock()  # for Windows, which cannot fork


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A draft that takes the name `path` if the block succeeds. Any earlier file stays until then."""
    draft = _draft_in(path.parent)
    try:
        _remove_abandoned(path.parent)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # Windows, and some network disks, cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def open_shared(path: FilePath) -> IO[bytes]:
    """For a file that stays open or mapped. Windows would otherwise let nothing rename or remove it."""
    if sys.platform != "win32":
        return Path(path).open("rb")
    import _winapi
    import msvcrt

    share_everything = 7
    arguments = _winapi.GENERIC_READ, share_everything, 0, _winapi.OPEN_EXISTING, 0, 0
    return open(msvcrt.open_osfhandle(_winapi.CreateFile(os.fspath(path), *arguments), os.O_RDONLY), "rb")


def read_into(file: IO[bytes], offset: int, target: memoryview) -> int:
    """Fill `target` unless the file ends first, and count the bytes. Threads and forks may share `file`."""
    count = 0
    while count < len(target) and (more := _read_at(file, offset + count, target[count:])):
        count += more
    return count


def remove_shared(path: Path) -> None:
    """Remove a file, if there is one. Windows does so when the last that has it mapped lets go."""
    if sys.platform == "win32" and path.is_file():
        path.rename(draft := _draft_in(path.parent))  # which frees the name at once
        _remove_on_close(draft)
    else:
        path.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as file:
        file.write(data)


def write_json(path: Path, value: object) -> None:
    write_whole(path, f"{json.dumps(value, indent=2, ensure_ascii=False)}\n".encode())


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, whose files move to `folder` only if all goes well."""
    draft = _draft_in(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    try:
        _remove_abandoned(draft.parent)
        _check_free(folder)
        (staging := draft / "files").mkdir(parents=True)
        yield staging
        _check_free(folder)
        if folder.exists():  # it may be a mount point or someone's working directory, so it stays
            names = sorted(os.listdir(staging), key=lambda name: name == "config.json")
            write_json(draft / _MOVING, names)
            for name in names:
                (staging / name).rename(folder / name)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from None
    finally:
        _remove(draft)


def parse_json(text: str | bytes, place: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{place} is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(place) from None
    if isinstance(text, str) and text.count("[") + text.count("{") <= DEEPEST:
        return value
    level = [value]
    for _ in range(DEEPEST + 1):
        if not (level := [part for part in level if isinstance(part, dict | list)]):
            return value
        level = [inner for part in level for inner in (part.values() if isinstance(part, dict) else part)]
    raise _too_deep(place)


def read_json(path: Path, kind: type = dict) -> Any:
    """A file's object or list, which is empty if there is no such file."""
    value = parse_json(path.read_bytes(), str(path)) if path.is_file() else kind()
    if not isinstance(value, kind):
        raise InputError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return value


def _read_at(file: Any, offset: int, target: memoryview) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [target[:_LONGEST_READ]], offset)
    with _SEEKING:
        file.seek(offset)
        return int(file.readinto(target[:_LONGEST_READ]))


def _too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested more deeply than the limit of {DEEPEST} levels")


def _draft_in(folder: Path) -> Path:
    return folder / f".numbaformer-{os.getpid()}-{secrets.token_hex(4)}.partial"


def _replace(draft: Path, path: Path) -> None:
    """Windows cannot replace a file that is mapped, but can rename it. No clean-up knows that other name."""
    try:
        draft.replace(path)
    except PermissionError:
        if sys.platform != "win32" or not path.is_file():
            raise
        path.rename(earlier := path.with_name(f"{path.name}.{secrets.token_hex(4)}.old"))
        try:
            draft.rename(path)
        except OSError:
            earlier.rename(path)
            raise
        _remove_on_close(earlier)


def _remove_on_close(path: Path) -> None:
    if sys.platform == "win32":
        os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))


def _remove_abandoned(folder: Path) -> None:
    """The drafts of processes that were killed."""
    for path in folder.glob(".numbaformer-*.partial"):
        import psutil  # here, so that kernels can be compiled and cached with only NumPy and Numba

        if (draft := _DRAFT.fullmatch(path.name)) and not psutil.pid_exists(int(draft[1])):
            _remove(path)


def _remove(draft: Path) -> None:
    """A staged folder that stopped halfway through its move takes back what it had moved."""
    with suppress(OSError):
        if not draft.is_dir():
            return draft.unlink()
        if (draft / _MOVING).exists() and (waiting := os.listdir(draft / "files")):
            for name in set(read_json(draft / _MOVING, list)).difference(waiting):
                (draft.parent / Path(name).name).rename(draft / "files" / Path(name).name)
    shutil.rmtree(draft, ignore_errors=True)


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or not all(map(_DRAFT.fullmatch, os.listdir(folder)))):
        raise InputError(f"{folder} already exists and is not an empty folder; choose another, or remove it")
