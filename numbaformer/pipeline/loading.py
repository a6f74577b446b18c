"""Opening a model: one of ours, an export, or a Hugging Face checkpoint."""

import os
from pathlib import Path
from typing import Any

from numbaformer.errors import InputError
from numbaformer.files import FORMAT_VERSION, FilePath, read_json
from numbaformer.inference.engine import NativeEngine
from numbaformer.kernels import get_backend
from numbaformer.models import storage
from numbaformer.pipeline.folders import CONFIG, TOKENIZER
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pretrained import checkpoint
from numbaformer.pretrained.hub import download, is_hub_name, may_lack
from numbaformer.tasks import get_task
from numbaformer.tasks.base import BaseModel, Task
from numbaformer.training.records import WEIGHTS
from numbaformer.training.settings import Settings


def load(
    model: FilePath, *, device: str = "cpu", precision: str = "float32", threads: int | None = None
) -> Pipeline:
    """Open a folder that `train` or `save` wrote, a Hugging Face name or folder, or an export.

    An export runs on ONNX Runtime.
    """
    folder = Path(model)
    if (
        any(folder.glob("*.onnx"))
        and not (folder / WEIGHTS).exists()
        and "format_version" in _describe(folder)
    ):
        from numbaformer.export.runner import open_engine

        task = _task(folder)
        if (device, precision) != ("cpu", "float32"):
            raise InputError(f"an export runs on the cpu in float32, not on {device} in {precision}")
        engine = open_engine(folder, threads=Settings(threads=threads).threads)
        _check_together(folder, task, engine.vocab_size)
        return Pipeline(task, engine)
    open_device(device, precision, threads)
    start, origin = load_base_model(model)
    if start.task.name == "embed" and origin and isinstance(model, str) and is_hub_name(model):
        _check_pooling_is_known(model)
    return Pipeline(start.task, NativeEngine(start.model.to(device), precision), start.model, origin)


def load_base_model(model: FilePath) -> tuple[BaseModel, dict[str, Any] | None]:
    """A native model, and the settings of the Hugging Face checkpoint that it stems from, if it does."""
    name, folder = os.fspath(model), Path(model)
    from_hub = isinstance(model, str) and is_hub_name(name)
    if from_hub:
        folder = download(name, contents=False)
    description = _describe(folder)
    if "format_version" not in description:
        try:
            _, kind, config, _ = checkpoint.read_shape(folder)  # what cannot be used costs no download
            storage.check_size(kind, config)
            if from_hub:
                folder = download(name, contents=True)
            found = checkpoint.read(folder)
        except InputError as error:
            raise InputError(f"cannot load {name}: {error}") from None
        task = get_task(found.task)(found.tokenizer, **found.task_config)
        _check_together(folder, task, found.model.config.vocab_size)
        return BaseModel(name, task, found.model, found.spare), found.origin
    folder = download(name, contents=True) if from_hub else folder
    task = _task(folder)
    if not (folder / WEIGHTS).exists():
        if any(folder.glob("*.onnx")):
            raise InputError(
                f"{name} is an ONNX export, which cannot be trained: use the model that it came from"
            )
        raise InputError(f"{name} has no {WEIGHTS}. Training first writes it after its first validation")
    try:
        native = storage.build(description, folder / WEIGHTS)
    except InputError as error:
        raise InputError(f"cannot load {folder / CONFIG}: {error}") from None
    storage.load_weights(native, folder / WEIGHTS)
    _check_together(folder, task, native.config.vocab_size)
    return BaseModel(name, task, native, {}), description.get("origin")


def open_device(device: str, precision: str, threads: int | None) -> None:
    threads = Settings(threads=threads).threads
    backend = get_backend(device, precision)
    if threads is not None:
        backend.set_threads(threads)


def _check_pooling_is_known(name: str) -> None:
    if may_lack(name, download(name, contents=False), "modules.json"):
        raise InputError(
            f"the cache holds only a part of {name}. It lacks modules.json, which says how the model pools "
            "its vectors: load it once with a network"
        )


def _describe(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        cause = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model: {cause}")
    description: dict[str, Any] = read_json(folder / CONFIG)
    if "model_type" not in description and not {"format_version", "task"} <= description.keys():
        raise InputError(f"{folder} is not a model for a task: its {CONFIG} names no task and no model_type")
    if description.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        versions = f"format {description['format_version']}, and this numbaformer reads {FORMAT_VERSION}"
        raise InputError(f"{folder / CONFIG} is in {versions}")
    return description


def _task(folder: Path) -> Task:
    return get_task(_describe(folder).get("task")).stored_in(folder)


def _check_together(folder: Path, task: Task, size: int) -> None:
    """A checkpoint's table may be padded with rows that no token has."""
    padded = bool({"origin", "model_type"} & _describe(folder).keys())
    if task.tokenizer.vocab_size > size or (task.tokenizer.vocab_size < size and not padded):
        sizes = f"{task.tokenizer.vocab_size} tokens, but the model {size}"
        raise InputError(f"{folder / TOKENIZER} has {sizes}: they do not belong together")
