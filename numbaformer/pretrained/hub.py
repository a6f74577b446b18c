"""Finding a checkpoint's files on the Hugging Face Hub, or in its cache."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from numbaformer.errors import InputError

_SETTINGS = ["config.json", "*_config.json", "modules.json", "*Pooling/config.json", "*Normalize/config.json"]
_SETTINGS += ["config_sentence_transformers.json", "special_tokens_map.json", "added_tokens.json"]
_SETTINGS += ["chat_template.jinja", "numbaformer.json"]
_CONTENTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_CONTENTS += ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "source.spm", "target.spm"]
_CONTENTS += ["adapter_model.safetensors"]

_SECONDS_IF_CACHED, _SECONDS_OTHERWISE = 4, 60  # how long the Hub may take over a model's settings
_SECONDS_AFTER_A_STALL = 60  # for which a cached model is used without asking the Hub again
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_hub_name(name: str) -> bool:
    """Whether this is no path that exists, and has the form `[owner/]model[@revision]`."""
    has_the_form = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name, re.ASCII) is not None
    return has_the_form and not Path(name).exists()


class Snapshot:
    """One commit of a model, in the Hub's cache. At first its `folder` need hold only the settings."""

    _stalled_until = 0.0

    def __init__(self, name: str) -> None:
        self.name = name
        self.model, _, self._revision = name.partition("@")
        self._is_offline = False
        self.folder = self._settings()

    def download_contents(self) -> None:
        """Add the weights and the vocabulary, of the same commit."""
        self._download(self.folder.name, _SETTINGS + _CONTENTS, self._is_offline)

    def may_lack(self, file: str) -> bool:
        """Whether the model may have this file though the cache has not, since another library filled it."""
        from huggingface_hub import errors, hf_hub_download

        home, commit = self.folder.parents[1], self.folder.name
        known = self.folder / file, home / ".no_exist" / commit / file, home / "trees" / f"{commit}.json"
        if any(map(Path.exists, known)) or not any((home / part).is_dir() for part in ("blobs", ".no_exist")):
            return False
        try:  # which records the file's absence, too
            hf_hub_download(self.model, file, revision=commit, local_files_only=self._is_offline)
        except errors.LocalEntryNotFoundError:
            return True
        except Exception as error:
            return not isinstance(error, errors.EntryNotFoundError)
        return False

    def _settings(self) -> Path:
        """Those of the latest commit, or of the cached one if the Hub fails or keeps us waiting."""
        try:
            cached = self._download(self._revision, _SETTINGS + _CONTENTS, offline=True)
        except InputError:
            cached = None
        if cached is None or time.monotonic() >= Snapshot._stalled_until:
            seconds = _SECONDS_IF_CACHED if cached else _SECONDS_OTHERWISE
            try:
                return _within(seconds, lambda: self._download(self._revision, _SETTINGS, offline=False))
            except InputError:
                if cached is None:
                    raise
            except TimeoutError:
                Snapshot._stalled_until = time.monotonic() + _SECONDS_AFTER_A_STALL
        if cached is None:
            raise InputError(self._unreachable(f"it gave no answer in {_SECONDS_OTHERWISE} seconds"))
        self._is_offline = True
        return cached

    def _download(self, revision: str, patterns: list[str], offline: bool) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Patient(tqdm):
            """A model that is already in the cache gets no progress bar."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "delay": 2})  # type: ignore[no-untyped-call]

        try:
            folder = snapshot_download(
                self.model,
                revision=revision or None,
                allow_patterns=patterns,
                local_files_only=offline,
                tqdm_class=Patient,
            )
        except Exception as error:  # the client's errors and those of its HTTP library have no common base
            raise InputError(self._explained(error)) from None
        return Path(folder)

    def _explained(self, error: Exception) -> str:
        from huggingface_hub import errors

        if any(isinstance(cause, errors.GatedRepoError) for cause in (error, error.__cause__)):
            return f"{self.model} is gated: accept its terms on its Hugging Face page, then {_LOG_IN}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.model} has no branch, tag or commit {self._revision!r}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"there is no folder {self.name}, and the Hugging Face Hub has no such model that you may "
                f"read. If it is private, {_LOG_IN}"
            )
        return self._unreachable(str(error).partition("\n")[0])

    def _unreachable(self, cause: str) -> str:
        return (
            f"there is no folder {self.name}, and it could not be downloaded from the Hugging Face Hub. "
            f"Check the name and the network, or give a folder. ({cause:.400})"
        )


def download(name: str, *, contents: bool) -> Path:
    """The folder in the Hub's cache with a model's settings and, if asked, its weights and vocabulary."""
    snapshot = Snapshot(name)
    if contents:
        snapshot.download_contents()
    return snapshot.folder


def _within(seconds: float, work: Callable[[], Path]) -> Path:
    """The client's requests have no deadline. A daemon thread, unlike a pool's, does not hold up the exit."""
    result = Future[Path]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result.result(seconds)
