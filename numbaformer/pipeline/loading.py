"""Opening a model: one of ours, an export, or a Hugging Face checkpoint."""

import os
import zlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from numbaformer.core.module import Source
from numbaformer.core.quantised import WEIGHTS_PER_WORD, load_quantised
from numbaformer.core.roles import Decodes, Encodes
from numbaformer.core.tensor_files import TensorFile
from numbaformer.errors import InputError
from numbaformer.files import FORMAT_VERSION, FilePath, read_json
from numbaformer.inference.engine import NativeEngine
from numbaformer.kernels import QUANTISED, get_backend
from numbaformer.kernels.protocol import Backend, Weight
from numbaformer.models import Model
from numbaformer.models.sizes import BITS, check_stored_size, check_weights
from numbaformer.nn import Config
from numbaformer.pipeline.blueprint import Blueprint, Builder
from numbaformer.pipeline.folders import CONFIG, TOKENIZER
from numbaformer.pipeline.pipeline import Pipeline
from numbaformer.pretrained import checkpoint
from numbaformer.pretrained.adapters import ADAPTER_CONFIG, Adapter, Layout
from numbaformer.pretrained.hub import download, is_hub_name, may_lack
from numbaformer.tasks import get_task
from numbaformer.tasks.base import BaseModel, Task
from numbaformer.training.records import CHECKPOINT, WEIGHTS
from numbaformer.training.settings import Settings

_MOST_ADAPTERS = 8  # on top of each other


class _LeftInFile:
    """Stands for the back end of an adapter's base model, whose weights are read only as they are merged."""

    device = "cpu"

    def pack(self, weight: Weight, values: NDArray[Any]) -> str:
        return "file"


_Holder: TypeAlias = Backend | _LeftInFile | None


def load(
    path: FilePath,
    *,
    model: Builder | None = None,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
) -> Pipeline:
    """Open a folder that `train`, `save` or `quantize` wrote, a Hugging Face name or folder, or an export.

    The precision is by default float32, or on the cpu a quantised folder's own.
    An export runs on ONNX Runtime. `model` is the function that `train` was given, if any.
    """
    folder = Path(path)
    if (
        any(folder.glob("*.onnx"))
        and not (folder / WEIGHTS).exists()
        and "format_version" in _describe(folder)
    ):
        from numbaformer.export.runner import open_engine

        task = _task(folder)
        if (device, precision := precision or "float32") != ("cpu", "float32"):
            raise InputError(f"an export runs on the cpu in float32, not on {device} in {precision}")
        engine = open_engine(folder, threads=Settings(threads=threads).threads)
        _check_together(folder, task, engine.vocab_size)
        return Pipeline(task, engine)
    if precision is None:
        precision = (device == "cpu" and stored_precision(path)) or "float32"
    base, blueprint = load_base_model(path, model, open_device(device, precision, threads))
    if model and not blueprint.builder:
        raise InputError(f"{path} holds one of numbaformer's own models, so it takes no model=")
    is_checkpoint = base.spare is not None
    if base.task.name == "embed" and is_checkpoint and isinstance(path, str) and is_hub_name(path):
        _check_pooling_is_known(path)
    return Pipeline(base.task, NativeEngine(base.model.to(device), precision), base.model, blueprint)


def load_base_model(
    path: FilePath, builder: Builder | None = None, backend: _Holder = None, adapted: int = 0
) -> tuple[BaseModel, Blueprint]:
    """A native model, filled a tensor at a time. For a `backend`, its matrices are kept only packed.

    `adapted` counts the adapters that lie on it.
    """
    name, from_hub, folder = os.fspath(path), isinstance(path, str) and is_hub_name(path), _folder_of(path)
    if (folder / ADAPTER_CONFIG).exists() and not (folder / WEIGHTS).exists():
        try:
            return _adapted(name, download(name, contents=True) if from_hub else folder, backend, adapted)
        except InputError as error:
            raise InputError(f"cannot load the adapter {name}: {error}") from None
    if "format_version" in _describe(folder):
        folder = download(name, contents=True) if from_hub else folder
        task, blueprint, spare = _task(folder), read_blueprint(folder, builder), None
        model = _stored_model(folder, name, task, blueprint, backend)
    else:
        try:
            _, _, config = checkpoint.read_shape(folder)  # what cannot be used costs no download
            is_narrow = "bfloat16" in map(_describe(folder).get, ("dtype", "torch_dtype"))
            check_weights(config, config.encoder_layers + config.decoder_layers, _bits(backend, is_narrow))
            found = checkpoint.read(folder := download(name, contents=True) if from_hub else folder)
            task, spare = (
                get_task(found.task).build(found.tokenizer, **found.task_config),
                found.tensors.spare,
            )
            blueprint = Blueprint(found.config, found.origin)
            found.tensors.fill(model := blueprint.build(task), backend)
        except InputError as error:
            raise InputError(f"cannot load {name}: {error}") from None
    _check_together(folder, task, blueprint.config.vocab_size)
    return BaseModel(name, task, model, blueprint.origin, spare, folder), blueprint


def _bits(backend: _Holder, is_narrow: bool = False) -> int:
    """What a weight takes of the host once it is loaded, from a file that is in bfloat16 if `is_narrow`."""
    if isinstance(backend, _LeftInFile):
        return 0
    if backend is None:
        return 32
    if backend.device != "cpu":
        return 0 if backend.precision == "bfloat16" else 32  # which goes to the GPU a matrix at a time
    return min(BITS[backend.precision], 16 if is_narrow else 32)


def _count_layers(config: Config, task: Task) -> int:
    kind = task.model_class
    return config.encoder_layers * issubclass(kind, Encodes) + config.decoder_layers * issubclass(
        kind, Decodes
    )


class BaseRecord(NamedTuple):
    """What an adapter's folder says of its base model."""

    name: str
    revision: str | None  # of a model on the Hub
    digest: str  # of its weights

    @classmethod
    def of(cls, base: BaseModel) -> "BaseRecord":
        check = 0
        for path in (path for path in sorted(base.folder.glob("*.safetensors")) if path.name != CHECKPOINT):
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    check = zlib.crc32(block, check)
        if is_hub_name(base.name):
            return cls(base.name.partition("@")[0], base.folder.name, f"{check:08x}")
        return cls(str(base.folder.resolve()), None, f"{check:08x}")


def _adapted(name: str, folder: Path, backend: _Holder, below: int) -> tuple[BaseModel, Blueprint]:
    """The adapter's base model, with the adapter merged into it."""
    adapter = Adapter(folder)
    if below == _MOST_ADAPTERS:
        raise InputError(f"its base models go round in a circle, or are over {_MOST_ADAPTERS} adapters deep")
    if not (is_on_hub := is_hub_name(adapter.base)) and not Path(adapter.base).is_dir():
        raise InputError(f"its base model {adapter.base} is gone. If that has moved, edit {ADAPTER_CONFIG}")
    source = f"{adapter.base}@{adapter.revision}" if adapter.revision and is_on_hub else adapter.base
    base, blueprint = load_base_model(source, backend=_LeftInFile(), adapted=below + 1)
    task, own = base.task, read_json(folder / CONFIG)
    if "format_version" in own:
        if own.get("base_digest") != BaseRecord.of(base).digest:
            raise InputError(
                f"the weights of its base model {adapter.base} have changed since it was trained"
            )
        task, blueprint = _task(folder), read_blueprint(folder, None)
    elif kind := {"SEQ_CLS": "classify", "TOKEN_CLS": "tag"}.get(adapter.task_type):
        labels = [f"LABEL_{i}" for i in range(adapter.count_outputs(Layout(blueprint.family, kind)))]
        kind, fields = ("score", {}) if len(labels) == 1 else (kind, {"labels": labels})
        if (task.name, len(task.label_names) or 1) != (kind, len(labels)):
            task = get_task(kind).build(task.tokenizer, max_length=task.max_length, **fields)
    check_weights(blueprint.config, _count_layers(blueprint.config, task), _bits(backend))
    model, weights = blueprint.build(task), base.model.parameters()

    def from_base(key: str, shape: tuple[int, ...]) -> Source | None:
        if key in weights and weights[key].shape == shape:
            return weights[key].source
        values = base.spare(key, shape) if base.spare else None
        return None if values is None else values.view

    adapter.fill(model, Layout(blueprint.family, task.name), from_base, backend)
    return BaseModel(name, task, model, blueprint.origin, None, folder), blueprint


def stored_precision(path: FilePath) -> str | None:
    """That of a folder which `quantize` wrote."""
    if ((folder := _folder_of(path)) / ADAPTER_CONFIG).exists():
        return None
    description = _describe(folder)
    precision: str | None = description.get("precision") if "format_version" in description else None
    if precision not in (None, *QUANTISED):
        raise InputError(f"{folder / CONFIG} has a precision of {precision!r:.40}, not int8 or int4")
    return precision


def _folder_of(path: FilePath) -> Path:
    """Of a model on the Hub, it may hold only the settings so far."""
    return download(path, contents=False) if isinstance(path, str) and is_hub_name(path) else Path(path)


def read_blueprint(folder: Path, builder: Builder | None) -> Blueprint:
    try:
        return Blueprint.described(read_json(folder / CONFIG), builder)
    except InputError as error:
        raise InputError(f"cannot load {folder / CONFIG}: {error}") from None


def _stored_model(folder: Path, name: str, task: Task, blueprint: Blueprint, backend: _Holder) -> Model:
    if not (folder / WEIGHTS).exists():
        if any(folder.glob("*.onnx")):
            raise InputError(
                f"{name} is an ONNX export, which cannot be trained: use the model that it came from"
            )
        raise InputError(f"{name} has no {WEIGHTS}. Training first writes it after its first validation")
    weights, config, kind = TensorFile(folder / WEIGHTS), blueprint.config, task.model_class
    precision = stored_precision(folder)
    try:
        if blueprint.builder is None:
            if (stored := _describe(folder).get("model_class")) != kind.__name__:
                raise InputError(f"model_class must be {kind.__name__} for {task.name}, not {stored!r}")
            layers = _count_layers(config, task)
            check_weights(config, layers, BITS[precision] if precision else _bits(backend))
            check_stored_size(config, layers, weights.size * (WEIGHTS_PER_WORD if precision else 1))
        model = blueprint.build(task)
        if precision:
            load_quantised(model, weights, get_backend("cpu", precision))
            return model
        model.check_weights(weights)
    except InputError as error:
        raise InputError(f"cannot load {weights.name} by its {CONFIG}: {error}") from None
    for key, parameter in model.parameters().items():
        parameter.load(partial(weights.__getitem__, key), backend)
    return model


def open_device(device: str, precision: str, threads: int | None) -> Backend:
    threads = Settings(threads=threads).threads
    backend = get_backend(device, precision)
    if threads is not None:
        backend.set_threads(threads)
    return backend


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
