"""What a run is given. Whatever is wrong with its options fails here, before the slow work."""

from pathlib import Path
from typing import Any, NamedTuple

from numbaformer.core.roles import Decodes, Encodes
from numbaformer.data.loader import Loader
from numbaformer.data.sources import Data, Reading
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pipeline.blueprint import Builder
from numbaformer.pipeline.loading import stored_task
from numbaformer.pretrained.folders import description_file
from numbaformer.tasks.base import Job, LoadedModel, Task
from numbaformer.training.settings import Settings

# A task that does not take one of these refuses it.
_OF_SOME_TASKS = "balance", "labels", "label_separator", "probe", "folds", "prefix", "keep_labels", "rehearse"
_OF_SOME_MODELS = "sampled_softmax", "decoder_layers"
_OF_PICTURES = ("augment",)
_OF_SOUND = "language", "window_seconds"
_SHAPE = "width", "heads", "ffn_width", "norm", "activation", "positions", "rms_norm"


class TrainingRequest(NamedTuple):
    """What the user asks for."""

    kind: type[Task]
    data: Data
    valid: Data | None
    settings: Settings
    builder: Builder | None = None


def make_job(
    request: TrainingRequest, folder: Path | None, base: LoadedModel | None = None, resumes: bool = False
) -> Job:
    kind, data, valid, settings, builder = request
    for name in (*_OF_SOME_TASKS, *_OF_SOME_MODELS, *_OF_PICTURES, *_OF_SOUND):
        if getattr(settings, name) and not kind.takes(name):
            inputs = "" if kind.reads_text else " on inputs that are not text"
            raise InputError(f"{name} does not apply to {kind.name}{inputs}")
    if not kind.reads_text and (settings.tokenizer or settings.vocab_size):
        raise InputError(f"tokenizer and vocab_size do not apply to {kind.name}, which reads no text")
    if (settings.folds or 0) > 1 and valid is not None:
        raise InputError("give only one of folds and validation data")
    if settings.lora and builder:
        raise InputError("lora is for numbaformer's own models: wrap your layers in nn.LoRA yourself")

    if base:
        _check_base(kind, settings, base)
        max_length = settings.max_length or base.model.config.max_length
    else:
        settings = settings.with_defaults(**_shape_options(kind, settings))
        max_length = config_from_scratch(kind, settings, vocab_size=1).max_length

    reading = Reading(settings.columns, settings.header, settings.encoding, settings.delimiter)
    loader = Loader(data, valid, reading, settings.seed, folder)
    loader.holds_out = not settings.rehearse
    loader.drops_copies = settings.drop_copies
    resumed = stored_task(folder) if resumes and folder and description_file(folder).exists() else None
    return Job(loader, settings, max_length, base, resumed, is_own_model=builder is not None)


def config_from_scratch(kind: type[Task], settings: Settings, **inputs: Any) -> Config:
    """`inputs` are the fields that the data decides."""
    shape: dict[str, Any] = {name: getattr(settings, name) for name in (*_SHAPE, "max_length")}
    shape["encoder_layers"] = settings.layers
    shape["decoder_layers"] = settings.decoder_layers or settings.layers
    shape |= {**kind.preset(settings.preset).config, **kind.config}
    return Config(dropout=settings.dropout or 0.0, **shape | inputs)


def _shape_options(kind: type[Task], settings: Settings) -> dict[str, Any]:
    """The preset's, for a run from scratch."""
    if kind.needs_base:
        raise InputError(f"{kind.name} tunes {kind.needs}, so it needs --from")
    if settings.freeze or settings.probe or settings.lora:
        raise InputError(
            "freeze, probe and lora keep a trained model's layers as they are, so each needs --from"
        )
    preset = kind.preset(settings.preset)
    options = {name: getattr(preset, name) for name in (*_SHAPE, "max_length", "layers")}
    options["decoder_layers"] = None if settings.layers else preset.decoder_layers
    return options | {"preset": "tiny", "tokenizer": "bpe" if kind.reads_text else None}


def _check_base(kind: type[Task], settings: Settings, base: LoadedModel) -> None:
    own, limit = type(base.model), base.model.config.max_length
    if any(issubclass(own, role) != issubclass(kind.model_class, role) for role in (Encodes, Decodes)):
        raise InputError(f"{base.name} is a {own.__name__}, but {kind.name} needs {kind.needs}")
    if getattr(base.task, "media", None) != getattr(kind, "media", None) and issubclass(own, Decodes):
        raise InputError(f"{base.name} is a model to {base.task.name}, but {kind.name} needs {kind.needs}")
    if base.task.reads_text != kind.reads_text:
        reader, other = (kind.name, base.name) if kind.reads_text else (base.name, kind.name)
        raise InputError(f"{reader} reads text, but {other} does not")
    for name in ("preset", "layers", "decoder_layers", "tokenizer", "vocab_size", *_SHAPE):
        if getattr(settings, name) is not None:
            raise InputError(f"{name} cannot be set with --from: {base.name} has its own")
    if settings.max_length and settings.max_length > limit:
        raise InputError(
            f"{base.name} reads at most {limit} tokens, not a max_length of {settings.max_length}"
        )
