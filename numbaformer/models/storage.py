"""A model's files: `model.safetensors` holds weights by name, and `config.json` what rebuilds it."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from numbaformer.core.files import write_whole
from numbaformer.core.module import Module
from numbaformer.errors import InputError
from numbaformer.models import Classifier, Encoder, LanguageModel, MaskedLanguageModel, Model, Seq2Seq, Tagger
from numbaformer.models.sizes import check_weights
from numbaformer.nn import Config

_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (Seq2Seq, LanguageModel, Encoder, Classifier, Tagger, MaskedLanguageModel)
}


def save_weights(module: Module, path: str | os.PathLike[str]) -> None:
    """Write any module's weights. An earlier file is replaced only once the new one is whole."""
    write_whole(Path(path), save(module.weights()))


def load_weights(module: Module, path: str | os.PathLike[str]) -> None:
    """Fill a module that is built like the one that was saved, on whichever device it is."""
    try:
        module.load_weights(load_file(path))
    except (OSError, SafetensorError, InputError) as error:
        raise InputError(f"cannot load {os.fspath(path)}: {error}") from None


def describe(model: Model) -> dict[str, Any]:
    """The entries of `config.json` that `build` needs."""
    labels = {"labels": model.labels} if isinstance(model, Classifier | Tagger) else {}
    # Not "architecture": optimum takes a config.json with that key for an image model.
    return {"model_class": type(model).__name__, "config": asdict(model.config), **labels}


def check_size(kind: type[Model], config: Config) -> None:
    """Refuse a model that cannot fit, as building it would. A stack that it lacks does not count."""
    encoder = 0 if kind is LanguageModel else config.encoder_layers
    check_weights(config, encoder + (0 if issubclass(kind, Encoder) else config.decoder_layers))


def build(description: dict[str, Any]) -> Model:
    """An untrained model of the kind that `describe` described."""
    name = description.get("model_class")
    if name not in _ARCHITECTURES:
        raise InputError(f"model_class must be one of {', '.join(_ARCHITECTURES)}, not {name!r}")
    try:
        labels = [description["labels"]] if name in ("Classifier", "Tagger") else []
        model: Model = _ARCHITECTURES[name](Config(**description["config"]), *labels)
    except (KeyError, TypeError) as error:
        raise InputError(f"the model's configuration is incomplete or unknown: {error}") from None
    return model
