"""What models' folders share: the format's version, and ways to appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from numbaformer.errors import InputError

FORMAT_VERSION = 1


def write_whole(path: Path, data: bytes) -> None:
    """Any earlier file stays until the new one is on the disk."""
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    with suppress(OSError):  # Windows, and some network disks, cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, whose files move to `folder` only if all goes well."""
    try:
        _check_free(folder)
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with TemporaryDirectory(prefix=".export-", dir=nearest, ignore_cleanup_errors=True) as scratch:
            staging = Path(scratch, "files")  # made in the ordinary way, so that others may read it
            staging.mkdir()
            yield staging
            _check_free(folder, Path(scratch).name)
            if folder.exists():
                for path in list(staging.iterdir()):
                    path.rename(folder / path.name)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                staging.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from None


def _check_free(folder: Path, own: str = "") -> None:
    if folder.exists() and (not folder.is_dir() or any(path.name != own for path in folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder; choose another, or remove it")
