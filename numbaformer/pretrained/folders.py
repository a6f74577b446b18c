"""The folders that make up a model: its own and, under an adapter, its base model's."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.errors import InputError
from numbaformer.files import FORMAT_VERSION, FilePath, read_json
from numbaformer.kernels import QUANTISED
from numbaformer.pretrained.hub import Snapshot, is_hub_name
from numbaformer.training.records import WEIGHTS
from numbaformer.training.settings import read_toml

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# Our adapters' name for config.json, since transformers takes a folder that has one for a whole model.
DESCRIPTION = "numbaformer.json"

_MOST_ADAPTERS = 8  # on top of each other
_LFS_POINTER = b"version https://git-lfs."


def description_file(folder: Path) -> Path:
    return folder / DESCRIPTION if (folder / DESCRIPTION).exists() else folder / CONFIG


def readable(path: Path) -> Path:
    """Refuse a file that is there but cannot be used, which the libraries would report as something else."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return path
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there")
    return path


class Folder:
    """A model's or an adapter's folder. One from the Hub has only its settings until `download`."""

    def __init__(self, path: FilePath) -> None:
        self.name = str(path)
        self.snapshot = Snapshot(path) if isinstance(path, str) and is_hub_name(path) else None
        self.path = self.snapshot.folder if self.snapshot else Path(path)
        self.config: dict[str, Any] = read_json(readable(description_file(self.path)))
        self.is_ours = "format_version" in self.config
        # The settings of an adapter that peft could not apply are in our own description.
        self.adapter = read_json(readable(self.path / ADAPTER_CONFIG)) or self.config.get("adapter")
        self._check_is_finished()
        self._check_is_a_model()

    @property
    def has_weights(self) -> bool:
        return (self.path / WEIGHTS).exists() or (self.path / INDEX).exists()

    @property
    def is_export(self) -> bool:
        return self.is_ours and not self.has_weights and any(self.path.glob("*.onnx"))

    @property
    def precision(self) -> str | None:
        """That of a folder which `quantize` wrote."""
        precision: str | None = self.config.get("precision") if self.is_ours else None
        if precision not in (None, *QUANTISED):
            raise InputError(f"{self.path / CONFIG} has a precision of {precision!r:.40}, not int8 or int4")
        return precision

    def download(self) -> None:
        if self.snapshot:
            self.snapshot.download_contents()

    def base(self) -> "Folder | None":
        """What an adapter lies on. As in transformers, a local folder's own weights come first."""
        if not self.adapter or (self.has_weights and self.config and not self.snapshot):
            return None
        name, revision = self.adapter.get("base_model_name_or_path"), self.adapter.get("revision")
        if not name or not isinstance(name, str) or not isinstance(revision, str | None):
            raise InputError(f"{ADAPTER_CONFIG} must name its base model in base_model_name_or_path")
        # We record a revision only of a model on the Hub, so a folder of the same name is something else.
        if revision and (self.is_ours or not Path(name).is_dir()) and is_hub_name(f"{name}@{revision}"):
            return Folder(f"{name}@{revision}")
        if not is_hub_name(name) and not Path(name).is_dir():
            file = ADAPTER_CONFIG if (self.path / ADAPTER_CONFIG).exists() else DESCRIPTION
            raise InputError(f"its base model {name} is gone. If that has moved, edit {file}")
        return Folder(name)

    def _check_is_finished(self) -> None:
        run = self.path / "run.toml"
        if not run.is_file() or self.has_weights or (self.path / ADAPTER).exists() or self.is_export:
            return
        settings = read_toml(run)
        finish = f"numbaformer train {settings.get('task', 'TASK')} --out {shlex.quote(self.name)} --resume"
        advice = f"run `{finish}`" if settings.get("files") else "repeat its nf.train call with resume=True"
        raise InputError(
            f"the run in {self.name} is unfinished, and has saved no model yet. "
            f"If it was stopped, {advice} to finish it"
        )

    def _check_is_a_model(self) -> None:
        file = description_file(self.path)
        if not file.is_file() and not self.adapter:
            cause = f"it has no {CONFIG}" if self.path.is_dir() else "there is no such folder"
            raise InputError(f"{self.name} is not a model: {cause}")
        if not (self.adapter or "model_type" in self.config or (self.is_ours and "task" in self.config)):
            raise InputError(
                f"{self.name} is not a model for a task: its {file.name} names no task and no model_type"
            )
        if (version := self.config.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{file} is in format {version}, and this numbaformer reads {FORMAT_VERSION}")


class Overlay(NamedTuple):
    """Folders that lie on each other, so that an adapter's files hide its base model's."""

    folders: list[Folder]  # from the top, which the user named, to the one that has whole weights

    @classmethod
    def under(cls, top: Folder) -> "Overlay":
        folders = [top]
        while base := folders[-1].base():
            if len(folders) > _MOST_ADAPTERS:
                raise InputError(
                    f"its base models go round in a circle, or are over {_MOST_ADAPTERS} adapters deep"
                )
            folders.append(base)
        return cls(folders)

    def holding(self, *names: str) -> Path:
        """The highest folder that has any of these files, or else the lowest."""
        paths = [folder.path for folder in self.folders]
        return next((path for path in paths if any((path / name).exists() for name in names)), paths[-1])

    def __truediv__(self, name: str) -> Path:
        return readable(self.holding(name) / name)
