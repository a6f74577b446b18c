"""The files of a model's folder, and the guards against overwriting any."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from numbaformer.data.cache import CACHE, is_cache
from numbaformer.errors import InputError
from numbaformer.files import read_json, remove_shared
from numbaformer.pretrained.folders import ADAPTER, ADAPTER_CONFIG, DESCRIPTION, description_file
from numbaformer.recipes.findings import FINDINGS, has_findings
from numbaformer.training.records import CHECKPOINT, HISTORY, TIMES, WEIGHTS, is_untrained

CONFIG, TOKENIZER, RUN = "config.json", "tokenizer.json", "run.toml"
DISTILLATION = "distillation.json"  # a student beside its teacher

_MODEL_FILES = WEIGHTS, ADAPTER, ADAPTER_CONFIG, CHECKPOINT, CONFIG, DESCRIPTION, TOKENIZER
_RECORDS = HISTORY, TIMES, FINDINGS, RUN, DISTILLATION
_LOCK = ".numbaformer.lock"
_REPLACED = ".numbaformer-replaced"  # where an overwritten run waits until the new one has got somewhere


def check_vacant(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a model needs a folder")
    files = [*(folder / name for name in _MODEL_FILES), *folder.glob("*.onnx")]
    if found := [file.name for file in files if os.path.lexists(file)]:
        advice = ", or --resume its run" if is_resumable(folder) else ""
        advice += ", or --overwrite it" if _holds_a_run(folder) else ""
        raise InputError(f"{folder} already holds a model ({found[0]}): choose another folder{advice}")


def is_resumable(folder: Path) -> bool:
    return (folder / RUN).exists() and ((folder / CHECKPOINT).exists() or has_findings(folder))


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / ADAPTER).exists()


class RunFolder:
    """The folder of a run, from its lock to its end. What must be undone then joins `held`.

    Of the ranks of a job, only the one that `writes` changes anything.
    """

    def __init__(self, path: Path, held: ExitStack, writes: bool) -> None:
        self.path, self.held, self.writes = path, held, writes
        self.resumes = self._replaces = self._is_locked = False
        self.has_progress: Callable[[], bool] = lambda: False  # whether a failure should leave the run

    def open(self, resume: bool, overwrite: bool) -> None:
        """Refuse a folder that is in use, or that holds what the run may not replace."""
        if resume and overwrite:
            raise InputError("give only one of resume and overwrite")
        if _holds_a_run(self.path) or is_untrained(self.path) or has_findings(self.path):
            self._take_lock()
            if self.writes and not (self.path / RUN).exists():  # a start was killed between its first files
                remove_shared(self.path / (FINDINGS if has_findings(self.path) else CHECKPOINT))
        self.resumes = resume and is_resumable(self.path)
        self._replaces = overwrite and _holds_a_run(self.path)
        self._check_free()

    def check_is_not_read(self, base: str | None, reader: str = "--from") -> None:
        """The base model may itself be an adapter, whose own base is then read too."""
        seen = set()
        while self._replaces and base and Path(base).is_dir() and base not in seen:
            if Path(base).samefile(self.path):
                raise InputError(
                    f"{reader} reads {self.path}, so it cannot be overwritten: choose another --out"
                )
            seen.add(base)
            folder = Path(base)
            adapter = read_json(folder / ADAPTER_CONFIG) or read_json(folder / DESCRIPTION).get("adapter")
            base = adapter and str(adapter.get("base_model_name_or_path"))

    def lock(self) -> None:
        """Make the folder if there is none."""
        if not self._is_locked:
            self._take_lock()
            self._check_free()

    def begin(self) -> None:
        """Make room for a new run's files. If it fails before it gets anywhere, all is put back."""
        if self.writes and not self.resumes:
            self.held.enter_context(self._undone_on_failure())

    def drop_replaced(self) -> None:
        if (self.path / _REPLACED).is_dir():
            for name in os.listdir(self.path / _REPLACED):
                remove_shared(self.path / _REPLACED / name)
            shutil.rmtree(self.path / _REPLACED, ignore_errors=True)

    def _check_free(self) -> None:
        """A run replaces no file that a run did not write."""
        if self.resumes:
            return
        if self._replaces:
            found = [path.name for path in self.path.glob("*.onnx")]
        else:
            check_vacant(self.path)
            found = [name for name in _RECORDS if os.path.lexists(self.path / name)]
        if os.path.lexists(self.path / CACHE) and not is_cache(self.path / CACHE):
            found.append(CACHE)
        if found:
            harm = "no run wrote" if self._replaces else "a run would replace"
            raise InputError(f"{self.path} holds {' and '.join(found)}, which {harm}: choose another --out")

    def _take_lock(self) -> None:
        """The system holds the lock, so it ends with the process, however that dies."""
        self._is_locked = True
        if not self.writes:
            return
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"another run is training in {self.path}: wait for it, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        self.held.callback(self._leave, lock, missing)

    def _leave(self, lock: BaseFileLock, made: list[Path]) -> None:
        """A run that has written nothing leaves no folder."""
        lock.release()
        with suppress(OSError):
            if made and os.listdir(self.path) == [_LOCK]:
                (self.path / _LOCK).unlink()
            for path in made:
                path.rmdir()

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        names, aside = (*_MODEL_FILES, *_RECORDS), self.path / _REPLACED
        moved = [name for name in names if self._replaces and os.path.lexists(self.path / name)]
        if moved:
            aside.mkdir(exist_ok=True)
        for name in moved:
            (self.path / name).replace(aside / name)
        try:
            yield
        except BaseException as error:
            would_recur = isinstance(error, InputError | MemoryError)
            if not (self.has_progress() or (has_findings(self.path) and not would_recur)):
                for name in names:
                    remove_shared(self.path / name)
                for name in moved:
                    (aside / name).replace(self.path / name)
                with suppress(OSError):
                    aside.rmdir()
            raise


def _holds_a_run(folder: Path) -> bool:
    """Whether `train` wrote its files. The checkpoint of a finished run may have been removed."""
    if is_resumable(folder):
        return True
    with suppress(InputError):
        is_ours = "format_version" in read_json(description_file(folder))
        return is_ours and (folder / RUN).exists() and (folder / HISTORY).exists()
    return False
