"""Opening a model: one of ours, an export, or a Hugging Face checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.roles import Decodes, Encodes
from numbaformer.errors import InputError
from numbaformer.files import FilePath, read_json
from numbaformer.inference.engine import NativeEngine
from numbaformer.kernels import get_backend
from numbaformer.kernels.protocol import Backend
from numbaformer.models.sizes import check_stored_size, check_weights
from numbaformer.pipeline.blueprint import Blueprint, Builder
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pipeline.upgrade import upgraded_fields
from numbaformer.pretrained.folders import Folder, description_file
from numbaformer.pretrained.loader import Checkpoint, digest, read_checkpoint, stored_tokenizer, task_of
from numbaformer.tasks import all_tasks, get_task
from numbaformer.tasks.base import LoadedModel, Task
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.settings import Device, Precision, Settings


def load(
    path: FilePath,
    *,
    model: Builder | None = None,
    device: Device = "cpu",
    precision: Precision | None = None,
    threads: int | None = None,
) -> Pipeline:
    """Open a folder that `train`, `save` or `quantize` wrote, a Hugging Face name or folder, or an export.

    The precision is by default float32, or on the cpu a quantised folder's own.
    An export runs on ONNX Runtime. `model` is the function that `train` was given, if any.
    """
    folder = Folder(path)
    if folder.is_export:
        return _load_export(folder, device, precision or "float32", threads)
    stored = (device == "cpu" and folder.precision) or "float32"
    chosen = stored if precision is None else precision
    base, blueprint = _load_native(folder, model, open_device(device, chosen, threads), None)
    if model and not blueprint.builder:
        raise InputError(f"{path} holds one of numbaformer's own models, so it takes no model=")
    return Pipeline(base.task, NativeEngine(base.model.to(device), chosen), base.model, blueprint)


def load_base_model(
    path: FilePath,
    builder: Builder | None = None,
    backend: Backend | None = None,
    tuned_for: str | None = None,
) -> tuple[LoadedModel, Blueprint]:
    """A native model, filled a tensor at a time. For a `backend`, its matrices are kept only packed."""
    return _load_native(Folder(path), builder, backend, tuned_for)


class BaseRecord(NamedTuple):
    """What an adapter's folder says of its base model."""

    name: str
    revision: str | None  # of a model on the Hub
    digest: str  # of its weights

    @classmethod
    def of(cls, base: LoadedModel) -> "BaseRecord":
        if base.folder == Path(base.name):
            return cls(str(base.folder.resolve()), None, digest(base.folder))
        return cls(base.name.partition("@")[0], base.folder.name, digest(base.folder))


def stored_task(folder: Path) -> Task:
    """That of a run or an export."""
    description = read_json(description_file(folder))
    return _task(description, stored_tokenizer(folder, task_of(all_tasks(), description)))


def read_blueprint(folder: Path, builder: Builder | None) -> Blueprint:
    file = description_file(folder)
    try:
        return Blueprint.described(read_json(file), builder)
    except InputError as error:
        raise InputError(f"cannot load {file}: {error}") from None


def open_device(device: str, precision: str, threads: int | None) -> Backend:
    threads = Settings(threads=threads).threads
    backend = get_backend(device, precision)
    if threads is not None:
        backend.set_threads(threads)
    backend.compile_ahead("forward")
    return backend


def _load_native(
    folder: Folder, builder: Builder | None, backend: Backend | None, tuned_for: str | None
) -> tuple[LoadedModel, Blueprint]:
    try:
        head = get_task(tuned_for).hub_head if tuned_for else None
        checkpoint = read_checkpoint(folder, all_tasks(), backend, head)
        task = _task(checkpoint.description, checkpoint.tokenizer)
        blueprint = Blueprint.described(checkpoint.description, builder)
        if blueprint.builder is None:
            _check_size(checkpoint, task, blueprint)
        model = blueprint.build(task)
        if backend and not tuned_for and isinstance(model, Decodes):
            backend.compile_ahead("decode")
        checkpoint.weights.fill(model, backend)
        _check_vocabulary(checkpoint.description, task, blueprint.config.vocab_size)
    except InputError as error:
        kind = "the adapter " if folder.adapter else ""
        raise InputError(f"cannot load {kind}{folder.name}: {error}") from None
    loaded = LoadedModel(folder.name, task, model, blueprint.origin, checkpoint.read_unused, folder.path)
    return loaded, blueprint


def _load_export(folder: Folder, device: str, precision: str, threads: int | None) -> Pipeline:
    from numbaformer.export.runner import open_engine

    task = stored_task(folder.path)
    if (device, precision) != ("cpu", "float32"):
        raise InputError(f"an export runs on the cpu in float32, not on {device} in {precision}")
    engine = open_engine(folder.path, threads=Settings(threads=threads).threads)
    _check_vocabulary(folder.config, task, engine.vocab_size)
    return Pipeline(task, engine)


def _task(description: dict[str, Any], tokenizer: Tokenizer) -> Task:
    kind = task_of(all_tasks(), description)
    try:
        return kind.build(tokenizer, **upgraded_fields(kind, description, tokenizer))
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"config.json is incomplete: {error}") from None


def _check_size(checkpoint: Checkpoint, task: Task, blueprint: Blueprint) -> None:
    """Refuse a model that its files or the memory could not hold, before it is built."""
    kind, config = task.model_class, blueprint.config
    is_ours = "format_version" in checkpoint.description
    if is_ours and (stored := checkpoint.description.get("model_class")) != kind.__name__:
        raise InputError(f"model_class must be {kind.__name__} for {task.name}, not {stored!r} (config.json)")
    layers = config.encoder_layers if issubclass(kind, Encodes) else 0
    layers += config.decoder_layers if issubclass(kind, Decodes) else 0
    try:
        check_weights(config, layers, checkpoint.bits)
    except InputError as error:
        raise InputError(f"config.json: {error}") from None
    check_stored_size(config, layers, checkpoint.weights.size)


def _check_vocabulary(description: dict[str, Any], task: Task, size: int) -> None:
    """A checkpoint's table may be padded with rows that no token has."""
    tokens, is_padded = task.tokenizer.vocab_size, bool({"origin", "model_type"} & description.keys())
    if task.reads_text and (tokens > size or (tokens < size and not is_padded)):
        raise InputError(
            f"tokenizer.json has {tokens} tokens, but the model {size}: they do not belong together"
        )
